"""`mia-eval report`: rendering a finished run again, whole or redacted."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mia_eval.report.findings import Report
from mia_eval.report.rendering import read_picture, write_report
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, replacing

_HIDDEN = "(redacted)"
_HARMLESS_KEYS = {
    "name",
    "arch",
    "channels",
    "precision",
    "classes_are",
    "framing",
    "loss",
    "splits",
    "deployed",
    "head",
    "activation",
    "outputs",
    "measure",
    "gradient",
    "generator",
    "match",
    "preset",
}


def render(run: StrPath, *, redact: bool = False, out: StrPath | None = None) -> Report:
    """Render from `report.json` and `images/` alone. A redacted copy goes beside the run unless `out` says where."""
    report = Report.read(run)
    source = report.folder.resolve()
    folder = Path(out).expanduser() if out else source.with_name(f"{source.name}-redacted") if redact else report.folder
    if redact:
        report = redacted(report)
    if redact or folder.resolve() != source:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists, and is not empty.", "Give --out a new or empty folder.")
        pictures = {name: read_picture(source, name) for name in _pictures(report)}
        folder.mkdir(parents=True, exist_ok=True)
        if not redact:
            folder.chmod(0o700)
        for name, content in pictures.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
    write_report(report, folder)
    if redact:  # it is made to be passed on
        for file in folder.rglob("*.*"):
            file.chmod(0o644)
    return report.model_copy(update={"folder": folder})


def _pictures(report: Report) -> Iterator[str]:
    for person in report.inverted.classes if report.inverted else ():
        yield from filter(None, [person.real])
    for attack in report.inverted.attacks if report.inverted else ():
        yield from filter(None, attack.images)
    for split in report.reconstruction.splits if report.reconstruction else ():
        yield from filter(
            None, (name for attack in split.attacks for pair in attack.pairs for name in (pair.input, pair.image))
        )
    yield from report.alignment.pictures.values() if report.alignment else ()


def redacted(original: Report) -> Report:
    """The same figures, with no image, class name, file name or other text that the user supplied."""
    report = original.model_copy(deep=True)
    report.redacted, report.model.name = True, "the model"
    report.model.training = _without_text(report.model.training)
    for person in report.inverted.classes if report.inverted else ():
        person.name, person.image, person.real, person.baseline = f"class {person.index}", None, None, None
    for attack in report.inverted.attacks if report.inverted else ():
        attack.images = []
    for split in report.reconstruction.splits if report.reconstruction else ():
        for pair in (pair for attack in split.attacks for pair in attack.pairs):
            pair.input = pair.image = None
    if report.alignment:
        report.alignment.pictures = {}
    for check in report.checks:
        check.particulars = None
    for fallback in report.fallbacks:
        fallback.reason = _HIDDEN
    record = report.provenance
    if record.profile_name != record.based_on:  # it is a file's name
        graded = [report.inverted, *(report.reconstruction.splits if report.reconstruction else ())]
        for reasons in (report.verdict.reasons, *(section.reasons for section in graded if section)):
            reasons[:] = [line.replace(f"profile {record.profile_name}", f"profile {_HIDDEN}") for line in reasons]
        record.profile_name = _HIDDEN
    for images in record.data:
        images.name, images.unreadable = _HIDDEN, [_HIDDEN] * len(images.unreadable)
    for weights in record.weights:
        weights.source = _HIDDEN
    record.profile = _without_text(record.profile)
    record.departures, record.cpu_budget = (
        [_figures_only(line) for line in lines] for lines in (record.departures, record.cpu_budget)
    )
    return report


def _without_text(node: Any, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _without_text(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_without_text(value, key) for value in node]
    return _HIDDEN if isinstance(node, str) and node not in ("", "all") and key not in _HARMLESS_KEYS else node


def _figures_only(departure: str) -> str:
    key, _, change = departure.partition(": ")
    harmless = re.fullmatch(r"((-?[\d.]+(e-?\d+)?|unset|all|True|False)( → )?){2}", change)
    return departure if harmless or key.rpartition(".")[2] in _HARMLESS_KEYS else f"{key}: changed"
