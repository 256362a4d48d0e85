"""The report's charts."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mia_eval.report.findings import AlignmentResult, InversionAttackResult, ReconstructionResult, Report, SplitResult
from mia_eval.support.files import replacing

GREY = "#666666"
_MARKERS = "os^Dv"


def write_charts(report: Report, folder: Path) -> dict[str, str]:
    """Returns each chart's path within the folder."""
    figures = {}
    if report.inverted and any(len(attack.curve) > 1 for attack in report.inverted.attacks):
        figures["queries"] = _by_queries(report.inverted.attacks)
    if report.reconstruction and any(split.attacks for split in report.reconstruction.splits):
        figures["depth"] = _by_depth(report.reconstruction)
    if report.alignment and report.alignment.score is not None:
        figures["alignment"] = _along_attack(report.alignment)
    paths = {name: f"images/charts/{name}.png" for name in figures}
    for name, figure in figures.items():
        save_chart(figure, folder / paths[name])
    return paths


def save_chart(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=150, metadata={"Software": None})


def _by_queries(attacks: Sequence[InversionAttackResult]) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log"})
    for number, attack in enumerate(attack for attack in attacks if attack.curve):
        queries, scores, intervals = zip(*((one.queries, one.score, one.interval) for one in attack.curve), strict=True)
        _line(axes, number, attack.label, queries, scores, intervals)
    finish(axes, "Picked from a line-up (score)", "Queries, for all classes together", min(100, axes.get_ylim()[1] + 2))
    figure.legend(frameon=False, loc="outside right upper", fontsize=9)
    return figure


def _by_depth(result: ReconstructionResult) -> Figure:
    figure = Figure(figsize=(8, 3.9), layout="constrained")
    quality, matched = figure.subplots(1, 2)
    labels = dict.fromkeys(attack.label for split in result.splits for attack in split.attacks)
    for number, label in enumerate(labels):
        found = [(at, one) for at, split in enumerate(result.splits) for one in split.attacks if one.label == label]
        places = [at + min(0.06, 0.6 / len(labels)) * (number - (len(labels) - 1) / 2) for at, _ in found]
        _line(quality, number, label, places, [one.ssim for _, one in found], [one.ssim_interval for _, one in found])
        _line(matched, number, label, places, [one.score for _, one in found], [one.interval for _, one in found])
    quality.axhline(result.floor_ssim, color=GREY, linestyle=":", label="no information")
    if result.ceiling:
        quality.axhline(result.ceiling.ssim, color=GREY, linestyle="--", label="the prior's ceiling")
    for axes, title, top in (
        (quality, "Likeness to the input (SSIM)", 1),
        (matched, "Picked from a line-up (score)", 100),
    ):
        axes.set_xticks(range(len(result.splits)), list(map(_cut, result.splits)), fontsize=8)
        axes.set_xlim(-0.5, len(result.splits) - 0.5)
        finish(axes, title, "Split, the client's compute, and what is sent", top)
    figure.legend(*quality.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4, fontsize=9)
    return figure


def _cut(split: SplitResult) -> str:
    name = split.split if len(split.split) <= 12 else f"…{split.split[-11:]}"
    costs = (split.compute is not None and f"{split.compute:.0%}", split.bytes and f"{split.bytes / 1000:,.0f} kB")
    return "\n".join([literal(name), *(cost for cost in costs if cost)])


def _along_attack(result: AlignmentResult) -> Figure:
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes, *beside = figure.subplots(
        1, 1 + bool(result.values), squeeze=False, width_ratios=[3, 2][: 1 + bool(result.values)]
    )[0]
    done = [point.done for point in result.course]
    series = {"raw": [point.score for point in result.course]}
    series |= {name: [point.smoothed.get(name) for point in result.course] for name in result.smoothed}
    for number, (label, scores) in enumerate(series.items()):
        _line(axes, number, label, done, [float("nan") if score is None else score for score in scores], [])
    axes.axhline(result.chance, color=GREY, linestyle=":", label="a random direction")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    finish(axes, "Share of the gradient along the prior", "Progress of the attack", 1.15 * axes.get_ylim()[1])
    handles = axes.get_legend_handles_labels()[0]
    if confidence := [point.confidence for point in result.course if point.confidence is not None]:
        right = axes.twinx()
        handles += right.plot(done, confidence, color=GREY, linestyle="--", label="the model's confidence (right)")
        right.set(ylim=(0, 1.02))
        right.yaxis.set_major_formatter(PercentFormatter(1))
        right.spines["top"].set_visible(False)
    for counts in beside:
        everything = [score for own in result.values.values() for score in own]
        for own in result.values.values():
            counts.hist(own, bins=24, range=(min(everything), max(everything)), alpha=0.6)
        finish(counts, "Classes, by their score", "Score", counts.get_ylim()[1])
    figure.legend(handles=handles, frameon=False, ncols=5, loc="outside lower center", fontsize=9)
    return figure


def _line(
    axes: Axes,
    number: int,
    label: str,
    places: Sequence[float],
    values: Sequence[float],
    intervals: Sequence[tuple[float, float] | None],
) -> None:
    (line,) = axes.plot(places, values, marker=_MARKERS[number % len(_MARKERS)], label=literal(label), clip_on=False)
    for place, interval in zip(places, intervals, strict=False):
        if interval:
            axes.vlines(place, *interval, color=line.get_color(), alpha=0.4)


def finish(axes: Axes, title: str, across: str, top: float) -> None:
    axes.set(xlabel=across, ylim=(0, top))
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)


def literal(text: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
