"""A comparison's two tables, as rows of cells, and as CSV and LaTeX."""

import csv
import io
from dataclasses import dataclass

from mia_eval.choosing.comparison import Entry, Risk, Spread

# Each figure's factor and decimals. Any other has four significant digits.
_FORMS = {
    "Accuracy": (100, 1),
    "Score": (1, 1),
    "Rank 1": (100, 1),
    "Acc@1": (100, 1),
    "Acc@5": (100, 1),
    "SSIM": (1, 3),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "–": "--"}
_LATEX |= {"→": r"$\to$", "×": r"$\times$"} | {char: f"\\{char}" for char in "&%$#_{}"}

Cell = str | Spread | None


@dataclass(frozen=True)
class Table:
    """Its first `words` columns are labels."""

    columns: list[str]
    rows: list[list[Cell]]
    words: int

    @property
    def headings(self) -> list[str]:
        return [f"{name} (%)" if _FORMS.get(name, (1,))[0] == 100 else name for name in self.columns]

    @property
    def text(self) -> list[list[str]]:
        return [
            [" ± ".join(filter(None, _parts(name, cell))) or "–" for name, cell in zip(self.columns, row, strict=True)]
            for row in self.rows
        ]

    def csv(self) -> str:
        """A figure over seeds takes two columns."""
        spread = [any(isinstance(row[at], Spread) for row in self.rows) for at in range(len(self.columns))]
        writer = csv.writer(file := io.StringIO(), lineterminator="\n")
        names = [[name, f"{name}, deviation"] for name in self.headings]
        for row in (names, *(map(_parts, self.columns, row, strict=True) for row in self.rows)):
            writer.writerow(_inert(part) for parts, wide in zip(row, spread, strict=True) for part in parts[: 1 + wide])
        return file.getvalue()

    def latex(self) -> str:
        """It needs the package booktabs."""
        heading, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\"
            for row in (self.headings, *self.text)
        )
        layout = "l" * self.words + "r" * (len(self.columns) - self.words)
        lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def _parts(name: str, cell: Cell) -> list[str]:
    if not isinstance(cell, Spread):
        return [cell or "", ""]
    factor, form = (_FORMS[name][0], f".{_FORMS[name][1]}f") if name in _FORMS else (1, ".4g")
    return ["" if value is None else format(factor * value, form) for value in (cell.mean, cell.deviation)]


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def summary(risk: Risk) -> Table:
    def row(entry: Entry) -> list[Cell]:
        helps = (
            None
            if entry.role == "undefended"
            else "yes"
            if entry.helps
            else "in doubt"
            if entry.doubts
            else "not shown"
        )
        interval, p_value = "{:.0f} to {:.0f}".format(*entry.interval), entry.p_value and f"{entry.p_value:.4f}"
        return [entry.label, entry.role, entry.grade, helps, entry.accuracy, entry.score, interval, p_value or None]

    columns = ["Model", "Kind", "Grade", "Leaks less", "Accuracy", "Score", "Interval", "p"]
    return Table(columns, list(map(row, risk.entries)), 4)


def by_attack(risk: Risk) -> Table:
    names = list(
        dict.fromkeys(name for entry in risk.entries for figures in entry.attacks.values() for name in figures)
    )
    rows: list[list[Cell]] = [
        [entry.label, attack, entry.accuracy, *map(figures.get, names)]
        for entry in risk.entries
        for attack, figures in entry.attacks.items()
    ]
    return Table(["Model", "Attack", "Accuracy", *names], rows, 2)
