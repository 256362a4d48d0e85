"""Exposure against accuracy."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mia_eval.choosing.comparison import Entry, Risk
from mia_eval.report.charts import GREY, finish, literal

_LOOKS = {"undefended": ("s", "#1b1f24"), "baseline": ("D", "#9a5200"), "defense": ("o", "#1f6fb4")}
_LONGEST_LABEL = 40
_FAR_BEHIND = 0.15  # in accuracy. A model in doubt that lies further off would squeeze the rest together


def trade_off(risk: Risk) -> Figure:
    """Points carry their row's number, since labels would run into each other."""
    figure = Figure(figsize=(9, max(4.6, 0.24 * len(risk.entries) + 1)), layout="constrained")
    axes, keys = figure.subplots(), []
    front = sorted((100 * one.accuracy.mean, one.score.mean) for one in risk.entries if one.on_front)
    axes.plot(*zip(*front, strict=True), color=GREY, linestyle="--", zorder=1)
    least = min(entry.accuracy.mean for entry in risk.entries if entry.on_front or not entry.doubts) - _FAR_BEHIND
    for number, entry in enumerate(risk.entries, 1):
        marker, colour = _LOOKS[entry.role]
        colour = "#1a6b35" if entry.label == risk.recommended else colour
        look: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "markerfacecolor": "white" if entry.doubts else colour,
        }
        label = entry.label if len(entry.label) <= _LONGEST_LABEL else f"{entry.label[: _LONGEST_LABEL - 1]}…"
        if entry.accuracy.mean >= least:
            _point(axes, number, entry, look)
        else:
            label += ", off to the left"
        keys += axes.plot([], [], linestyle="", label=literal(f"{number}  {label}"), **look)
    keys.append(Line2D([], [], color=GREY, linestyle="--", label="the Pareto front"))
    top = min(100, 1.1 * max(entry.interval[1] for entry in risk.entries) + 1)
    finish(axes, "Exposure (score). Lower and further right is better", "Held-out accuracy (%)", top)
    figure.legend(handles=keys, frameon=False, loc="outside right upper", fontsize=9)
    return figure


def _point(axes: Axes, number: int, entry: Entry, look: dict[str, Any]) -> None:
    across, up = 100 * entry.accuracy.mean, entry.score.mean
    axes.vlines(across, *entry.interval, color=look["color"], alpha=0.25)
    if edges := entry.accuracy_interval:
        axes.hlines(up, 100 * edges[0], 100 * edges[1], color=look["color"], alpha=0.25)
    axes.plot(across, up, markersize=11, clip_on=False, zorder=3, **look)
    ink = look["color"] if entry.doubts else "white"
    axes.text(across, up, str(number), color=ink, fontsize=7, ha="center", va="center_baseline", zorder=3)
