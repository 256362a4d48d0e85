"""Label lists: a CSV or TSV file, or CelebA's lists of identities and attributes."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mia_eval.data.places import is_image
from mia_eval.support.errors import InputError, some, suggest
from mia_eval.support.files import read_text

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_FILES = ("file", "filename", "filepath", "image", "imageid", "path")
_LABELS = ("label", "labels", "class", "classname", "classid", "target", "category")
_SUBJECTS = ("subject", "subjectid", "patient", "patientid", "personid", "identity", "person")
_FLAGS = {"1": True, "true": True, "0": False, "-1": False, "false": False}
_EXAMPLE = "Each row needs an image file and its label, such as: images/1.jpg,alice"


@dataclass(frozen=True)
class Row:
    file: PurePosixPath
    label: str
    tags: tuple[str, ...]
    subject: str


def read_list(path: Path, column: str | None, *, labelled: bool) -> tuple[list[Row], tuple[str, ...]]:
    """The rows, and the names of the columns if each is a label of its own."""
    table, first = _table(path)
    files = next(index for index, cell in enumerate(table[first][1]) if is_image(_as_path(cell)))
    width = max(len(cells) for _, cells in table[first:])
    above = [cells for _, cells in reversed(table[:first])]  # there may be a title, or a row of remarks
    header = max(above, key=lambda cells: any(_plain(cell) in (*_FILES, *_LABELS) for cell in cells), default=[])
    if 0 < len(header) == width - 1 and files == 0 and _plain(header[0]) not in _FILES:
        header = ["", *header]  # CelebA gives its files' column no name
    if len(header) != width:  # there is none, or it is a title or a count
        header = []
    body = [(line, cells + [""] * (width - len(cells))) for line, cells in table[first:] if cells != header]
    columns = {
        header[index] if header else str(index + 1): _whole_numbers([cells[index] for _, cells in body])
        for index in range(width)
        if index != files and (header[index] if header else any(cells[index] for _, cells in body))
    }
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'.", "Rename or remove one.")
    labels, subjects = _roles(path, columns, column) if labelled else ([], None)
    tagged = tuple(labels) if len(labels) > 1 else ()

    rows: dict[PurePosixPath, Row] = {}
    for at, (line, cells) in enumerate(body):
        label = columns[labels[0]][at] if len(labels) == 1 else ""
        if not is_image(_as_path(cells[files])):
            raise InputError(f"{path}, line {line}: '{cells[files]:.60}' is not an image's name.", _EXAMPLE)
        if len(labels) == 1 and not label:
            raise InputError(f"{path}, line {line}: the label is missing.", _EXAMPLE)
        tags = tuple(name for name in tagged if _FLAGS[columns[name][at].lower()])
        row = Row(_as_path(cells[files]), label, tags, columns[subjects][at] if subjects else "")
        if rows.setdefault(row.file, row) != row:
            raise InputError(
                f"{path}, line {line}: {row.file} is listed again, with another label.",
                "Keep one row a file. For several labels an image, give each label a column of 0 and 1.",
            )
    return list(rows.values()), tagged


def _table(path: Path) -> tuple[list[tuple[int, list[str]]], int]:
    """The rows that are not empty, with their line numbers, and which is the first to name an image."""
    text = read_text(path)
    after_file = re.search(r"""\.(?:jpe?g|jfif|png|webp|bmp|p[gpn]m|tiff?|gif|avif|dcm)\b"? *(.?)""", text, re.I)
    if after_file is None:
        raise InputError(f"{path} names no image file, so it is not a label list.", _EXAMPLE)
    start = text.rfind("\n", 0, after_file.start()) + 1
    before = re.sub(r'"[^"]*("|$)', "", text[start : after_file.start()])
    delimiter = next((mark for mark in [after_file[1], *before[::-1]] if mark and mark in ",;\t|"), None)
    if delimiter:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}.", "Check the quotes there.") from None
    else:
        rows = [(number, _words(line)) for number, line in enumerate(text.split("\n"), 1)]
    filled = max(index for _, cells in rows for index, cell in enumerate(cells) if cell) + 1
    table = [(line, cells[:filled]) for line, cells in rows if any(cells) and not re.match(r"#(\s|$)", cells[0])]
    first = next((at for at, (_, cells) in enumerate(table) if any(is_image(_as_path(one)) for one in cells)), None)
    if first is None:
        raise InputError(f"{path} names no image file in a column of its own.", _EXAMPLE)
    return table, first


def _words(line: str) -> list[str]:
    """Spaces part the columns, except in a file's name at the start."""
    words = line.split()
    end = next((at for at, word in enumerate(words) if is_image(_as_path(word))), 0) + 1
    return [" ".join(words[:end]), *words[end:]] if end > 1 and not words[0].isdecimal() else words


def _roles(path: Path, columns: dict[str, list[str]], chosen: str | None) -> tuple[list[str], str | None]:
    """The columns of labels, and the column of subjects."""

    def named(words: Sequence[str], taken: Sequence[str] = ()) -> str | None:
        return next((name for word in words for name in columns if _plain(name) == word and name not in taken), None)

    if chosen is not None and chosen not in columns:
        raise InputError(f"{path} has no column '{chosen}'.", suggest(chosen, columns))
    flags = [name for name, values in columns.items() if all(value.lower() in _FLAGS for value in values)]
    rest = [name for name in columns if name != named(_SUBJECTS)] or list(columns)
    if label := chosen or named(_LABELS):
        labels = [label]
    elif len(rest) == 1 or (len(flags) > 1 and flags == rest):
        labels = rest
    else:
        raise InputError(
            f"{path} has {'several columns that could be' if columns else 'no column for'} the label.",
            f"Choose with --set data.label=NAME, from: {some(columns, 8)}" if columns else _EXAMPLE,
        )
    return labels, named(_SUBJECTS, labels)


def _whole_numbers(cells: list[str]) -> list[str]:
    """Spreadsheets and NumPy write the label 3 as 3.0, 3,0 or 3.000e+00."""
    if not all(re.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d\d?)?", cell) for cell in cells):
        return cells
    numbers = {cell: float(cell.replace(",", ".")) for cell in set(cells) if not cell.lstrip("-").isdecimal()}
    if not all(number.is_integer() and abs(number) < 1e15 for number in numbers.values()):
        return cells
    return [str(int(numbers[cell])) if cell in numbers else cell for cell in cells]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _as_path(cell: str) -> PurePosixPath:
    return PurePosixPath(cell.replace("\\", "/"))
