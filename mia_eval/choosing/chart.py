"""Exposure against accuracy."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mia_eval.choosing.comparison import Risk
from mia_eval.report.charts import GREY, finish, literal

_LOOKS = {"undefended": ("s", "#1b1f24"), "baseline": ("D", "#9a5200"), "defense": ("o", "#1f6fb4")}
_LONGEST_LABEL = 40


def trade_off(risk: Risk) -> Figure:
    """Points carry their row's number, since labels would run into each other."""
    figure = Figure(figsize=(9, max(4.6, 0.24 * len(risk.entries) + 1)), layout="constrained")
    axes, keys = figure.subplots(), []
    front = sorted((100 * one.accuracy.mean, one.score.mean) for one in risk.entries if one.on_front)
    axes.plot(*zip(*front, strict=True), color=GREY, linestyle="--", zorder=1)
    for number, entry in enumerate(risk.entries, 1):
        across, up, (marker, colour) = 100 * entry.accuracy.mean, entry.score.mean, _LOOKS[entry.role]
        colour = "#1a6b35" if entry.label == risk.recommended else colour
        axes.vlines(across, *entry.interval, color=colour, alpha=0.25)
        if entry.accuracy_interval:
            axes.hlines(
                up, 100 * entry.accuracy_interval[0], 100 * entry.accuracy_interval[1], color=colour, alpha=0.25
            )
        face, ink = ("white", colour) if entry.doubts else (colour, "white")
        axes.plot(across, up, marker, color=colour, markerfacecolor=face, markersize=12, clip_on=False, zorder=3)
        axes.text(across, up, str(number), color=ink, fontsize=7.5, ha="center", va="center_baseline", zorder=3)
        label = entry.label if len(entry.label) <= _LONGEST_LABEL else f"{entry.label[: _LONGEST_LABEL - 1]}…"
        keys.append(
            Line2D(
                [],
                [],
                color=colour,
                markerfacecolor=face,
                marker=marker,
                linestyle="",
                label=literal(f"{number}  {label}"),
            )
        )
    keys.append(Line2D([], [], color=GREY, linestyle="--", label="the Pareto front"))
    top = min(100, 1.1 * max(entry.interval[1] for entry in risk.entries) + 1)
    finish(axes, "Exposure (score). Lower and further right is better", "Held-out accuracy (%)", top)
    figure.legend(handles=keys, frameon=False, loc="outside right upper", fontsize=9)
    return figure
