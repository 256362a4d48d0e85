"""The recommendation, and the sentences that give it."""

from collections.abc import Iterator, Sequence

from mia_eval.choosing.comparison import Entry, Risk
from mia_eval.choosing.contenders import Contender
from mia_eval.choosing.weighing import weigh
from mia_eval.support.errors import some


def advise(contenders: Sequence[Contender], split: str | None, most_loss: float) -> Risk:
    entries, tested = weigh(contenders, split)
    plain = entries[0]
    leaks = plain.grade in ("moderate", "high")
    helpful = sorted(
        (one for one in entries if one.helps and leaks), key=lambda one: (one.score.mean, -one.accuracy.mean)
    )
    best = next((one for one in helpful if _loss(one, plain) <= most_loss + 1e-9), None)
    if best:
        lines = [f"Choose {best.label}. It {_effect(best, plain)}.", *_about(best, entries)]
    elif not leaks:
        lines = [f"No leak was shown in the undefended model ({plain.grade}), so none can be shown to reduce it."]
    elif helpful:
        lines = [f"None helps at a cost of {most_loss:g} points of accuracy or less."]
    else:
        lines = [
            f"None helps: none was shown to leak less than the undefended model, which scores {plain.score.mean:.0f}."
        ]
    if helpful and helpful[0] is not best:
        least = helpful[0]
        lines.append(f"If you can bear the loss, {least.label} {_effect(least, plain)}. It is graded {least.grade}.")
    for entry in entries[1:]:
        if entry.doubts:
            lines.append(f"{entry.label} is in doubt, and so is not recommended: {some(entry.doubts)}.")
    if min(len(one.runs) for one in contenders) == 1:
        lines.append(
            "Training the same model again also moves its score. With one seed, the tests cannot allow for that."
        )
    return Risk(split=split, tested=tested, entries=entries, recommended=best and best.label, advice=lines)


def _loss(entry: Entry, plain: Entry) -> float:
    return 100 * (plain.accuracy.mean - entry.accuracy.mean)


def _effect(entry: Entry, plain: Entry) -> str:
    loss = round(_loss(entry, plain), 1)
    cost = f"costs {loss:g} points of accuracy" if loss > 0 else "costs no accuracy"
    return (
        f"cuts your exposure from {plain.score.mean:.0f} to {entry.score.mean:.0f}, and {cost} "
        f"({plain.accuracy.mean:.1%} before, {entry.accuracy.mean:.1%} after)"
    )


def _about(best: Entry, entries: Sequence[Entry]) -> Iterator[str]:
    if best.grade in ("moderate", "high"):
        yield f"The model still leaks with it, and is graded {best.grade}."
    elif best.grade == "inconclusive":
        yield "Its own audit is inconclusive, so it has not been shown to be safe."
    if best.role == "baseline" and any(one.role == "defense" for one in entries):
        yield "That is a cheap baseline, and no defense beat it within the allowed loss of accuracy."
    elif not any(one.role == "baseline" for one in entries):
        yield "It was not weighed against the cheap baselines, such as stopping early."
