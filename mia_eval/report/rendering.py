"""From findings and their images to `report.html`, `report.md`, `report.json` and `profile.yaml`."""

import base64
import hashlib
import html
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined, Template
from markupsafe import Markup

from mia_eval.measure.grades import HEADINGS
from mia_eval.profile.text import dump_yaml
from mia_eval.report.charts import write_charts
from mia_eval.report.findings import ClassResult, Report
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError
from mia_eval.support.files import write_text

_MISSING = "–"


def write_report(report: Report, folder: Path) -> None:
    """The folder must already hold the images that the findings name."""
    values = {
        **{name: getattr(report, name) for name in Report.model_fields},
        "charts": write_charts(report, folder),
        "inversion": report.inverted,
        "people": sorted(report.inverted.classes, key=_exposure) if report.inverted else [],
        "measures": _measures(report),
        "headings": HEADINGS,
        "untested": list(_untested(report)),
        "profile_yaml": dump_yaml(report.provenance.profile),
    }
    script = resource("report.js")
    page = template("report.html.jinja", autoescape=True).render(
        values,
        embed=lambda name: embedded(folder, name),
        style=Markup(resource("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(folder / "report.html", page)
    write_text(folder / "report.md", template("report.md.jinja", finalize=markdown_text).render(values))
    write_text(folder / "profile.yaml", str(values["profile_yaml"]))
    write_text(folder / "report.json", report.model_dump_json(indent=1))


def embedded(folder: Path, name: str) -> str:
    return f"data:image/png;base64,{base64.b64encode(read_picture(folder, name)).decode()}"


def read_picture(folder: Path, name: str) -> bytes:
    path = folder / name
    if not (path.is_file() and path.resolve().is_relative_to(folder.resolve())):
        raise InputError(f"{path} is missing, or is a link out of the folder.", "Run the audit again to restore it.")
    return path.read_bytes()


def resource(name: str) -> str:
    return files("mia_eval_reports").joinpath(name).read_text(encoding="utf-8")


@cache
def template(name: str, *, autoescape: bool = False, finalize: Callable[[Any], Any] | None = None) -> Template:
    environment = Environment(
        loader=FunctionLoader(resource),
        autoescape=autoescape,
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": _figure, "span": _span, "size": _size}
    return environment.get_template(name)


def _figure(value: float | None, form: str = ".2f") -> str:
    return _MISSING if value is None else format(value, form)


def _span(interval: tuple[float, float] | None, form: str = ".0f") -> str:
    return _MISSING if interval is None else " to ".join(format(edge, form) for edge in interval)


def _size(size: int | tuple[int, int]) -> str:
    return str(size) if isinstance(size, int) else "×".join(map(str, size))


def markdown_text(value: object) -> str:
    """Every value that a Markdown template prints is text, whatever it looks like."""
    if isinstance(value, Markup):
        return value
    text = html.escape(printable(str(value)), quote=False)
    return re.sub(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _measures(report: Report) -> dict[str, str]:
    """The measures of likeness that were taken, and how to print each."""
    attacks = [one for split in report.reconstruction.splits for one in split.attacks] if report.reconstruction else []
    forms = {"ssim": ".2f", "psnr": ".1f", "mse": ".4f", "lpips": ".2f", "niqe": ".1f"}
    return {name: form for name, form in forms.items() if any(getattr(one, name) is not None for one in attacks)}


def _exposure(person: ClassResult) -> tuple[float, float]:
    return person.rank or 0, -(person.similarity or 0)


def _untested(report: Report) -> Iterator[str]:
    yield "whether a given person or image was in the training set (membership inference)"
    yield "what the model reveals of attributes, such as health or age"
    yield "theft of the model, poisoning and adversarial inputs"
    inversion, reconstruction = report.inversion, report.reconstruction
    if report.templates:
        yield "leakage of the training set, which takes the model's head"
    elif inversion is None:
        yield "rebuilding the training classes (inversion is switched off)"
    else:
        if (others := report.model.classes - len(inversion.classes)) > 0:
            yield f"the {others:,} classes outside the sample"
        if all(attack.access != "weights" for attack in inversion.attacks):
            yield "an attacker who holds the weights"
        if all(attack.access == "labels" for attack in inversion.attacks):
            yield "an attacker who sees the scores"
    if reconstruction is None:
        yield "rebuilding inputs from features (reconstruction is switched off)"
    elif reconstruction.grade is None:
        yield "a deployed split: none was named, so the results by depth do not count towards the verdict"
