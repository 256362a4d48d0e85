"""`mia-eval compare`: privacy against accuracy, across finished runs."""

import math
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from mia_eval.choosing import tables
from mia_eval.choosing.advice import advise
from mia_eval.choosing.chart import trade_off
from mia_eval.choosing.comparison import Comparison
from mia_eval.choosing.contenders import Contender, check_comparable, grouped, risks_of
from mia_eval.report.charts import save_chart
from mia_eval.report.findings import Report
from mia_eval.report.rendering import embedded, markdown_text, resource, template
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, write_text

MOST_LOSS = 5.0


def compare(runs: Sequence[StrPath], out: StrPath, *, most_loss: float = MOST_LOSS) -> Comparison:
    """Weigh finished audits against the first that has no defense, and write the comparison to `out`.

    Runs whose models differ only in their training seed count as one. A recommendation may cost `most_loss` points of
    accuracy.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("A comparison takes two runs or more.", "Give the undefended model's, and a defended one's.")
    if not (math.isfinite(most_loss) and most_loss >= 0):
        raise InputError(f"--most-loss is {most_loss}.", "Give the points of accuracy that may be lost, such as 5.")
    folder = Path(out).expanduser()
    if folder.exists() and not (
        folder.is_dir() and ((folder / "comparison.json").is_file() or not any(folder.iterdir()))
    ):
        raise InputError(f"{folder} already exists, and is not a comparison's folder.", "Give --out a new folder.")
    return write_comparison(grouped([Report.read(run) for run in runs]), folder, most_loss)


def write_comparison(
    contenders: Sequence[Contender], folder: Path, most_loss: float, left_out: Sequence[str] = ()
) -> Comparison:
    runs = [run for contender in contenders for run in contender.runs]
    for risk in (risks := risks_of(runs)):
        check_comparable(runs, risk)
    advised = [advise(contenders, risk, most_loss) for risk in risks]
    comparison = Comparison(most_loss=most_loss, risks=advised, left_out=list(left_out), folder=folder)
    write_text(folder / "comparison.json", comparison.model_dump_json(indent=1))
    sections = []
    for number, found in enumerate(advised, risks[0] is not None):
        stem = f"split-{number}" if found.split else "inversion"
        save_chart(trade_off(found), folder / f"{stem}.png")
        made = {"summary": tables.summary(found), "attacks": tables.by_attack(found)}
        for name, table in made.items():
            write_text(folder / f"{stem}-{name}.csv", table.csv())
            write_text(folder / f"{stem}-{name}.tex", table.latex())
        sections.append({"risk": found, "stem": stem, **made})
    values = {"comparison": comparison, "sections": sections, "first": runs[0]}
    page = template("comparison.html.jinja", autoescape=True)
    write_text(
        folder / "comparison.html",
        page.render(values, embed=lambda name: embedded(folder, name), style=Markup(resource("report.css"))),
    )
    write_text(folder / "comparison.md", template("comparison.md.jinja", finalize=markdown_text).render(values))
    return comparison
