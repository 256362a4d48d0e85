"""From comparable runs to entries and their tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mia_eval.choosing.comparison import Entry, Spread
from mia_eval.choosing.contenders import Contender
from mia_eval.measure.grades import Grade, worst
from mia_eval.measure.identification import Integers, line_up_score
from mia_eval.measure.intervals import Interval, bounded_interval
from mia_eval.measure.paired import holm, lower_p_value
from mia_eval.report.findings import ADAPTIVE, REFRAMED, Report
from mia_eval.support.errors import InputError

LEVEL = 0.05
_ON_THE_ATTACKS = ("gradients-flow", "attack-converged", "inversion-attacks-ran", "output-varies")
_UNADAPTED = "it met no attack that adapts to it"
_PAPERS = ("Acc@1", "Acc@5", "KNN distance")


@dataclass(frozen=True)
class _Exposure:
    """One run's. `ranks` are the strongest attack's, person by person. A memorisation test has none."""

    accuracy: float
    score: float
    interval: Interval
    grade: Grade
    tested: int
    candidates: int
    ranks: Integers | None
    attacks: dict[str, dict[str, float]]
    doubts: list[str]


def _of_inversion(run: Report) -> _Exposure:
    found, attacks = run.inversion, {}
    assert found and run.model.accuracy is not None
    if found.score is None or found.interval is None:
        raise InputError(f"{run.folder} could not measure inversion.", "See its report for what it lacks.")
    for attack in sorted(found.attacks, key=lambda attack: attack.score or 0):  # the stronger framing stays
        figures = {"Score": attack.score, "Rank 1": attack.rank1}
        figures |= {one.name: one.value for one in found.papers if one.attack == attack.label and one.name in _PAPERS}
        attacks[_plain(attack.label)] = {name: value for name, value in figures.items() if value is not None}
    ranks = np.array([person.rank for person in sorted(found.classes, key=lambda person: person.name)])
    return _Exposure(
        run.model.accuracy if found.accuracy is None else found.accuracy,
        *(found.score, found.interval, found.grade, len(found.classes), found.candidates or 0),
        ranks if found.test == "identification" else None,
        {_plain(attack.label): attacks[_plain(attack.label)] for attack in found.attacks},
        [*_failed(run, _ON_THE_ATTACKS), *([_UNADAPTED] if found.defense else [])],  # no query attack adapts
    )


def _of_split(run: Report, name: str) -> _Exposure:
    assert run.reconstruction and run.model.accuracy is not None
    found = next(split for split in run.reconstruction.splits if split.split == name)
    if found.score is None or found.interval is None:
        raise InputError(f"In {run.folder}, every attack at {name} crashed.", "Audit that model again.")
    attacks: dict[str, dict[str, float]] = {_plain(attack.label): {} for attack in found.attacks}
    for attack in sorted(found.attacks, key=lambda attack: (attack.score, attack.ssim)):  # the stronger way stays
        attacks[_plain(attack.label)] = {"Score": attack.score, "Rank 1": attack.rank1, "SSIM": attack.ssim}
    ranks = np.array([pair.rank for attack in found.attacks if attack.label == found.best for pair in attack.pairs])
    doubts = list(_failed(run, [f"reconstruction-attacks-ran-at-{name}"]))
    if found.defense and found.distortion != 0:  # it is None where the features change their shape
        doubts += [] if any(attack.adaptive for attack in found.attacks) else [_UNADAPTED]
        doubts += ["its cost in accuracy could not be measured"] if found.accuracy is None else []
    accuracy = run.model.accuracy if found.accuracy is None else found.accuracy
    return _Exposure(
        accuracy,
        found.score,
        found.interval,
        found.grade,
        len(ranks),
        run.reconstruction.candidates,
        ranks,
        attacks,
        doubts,
    )


def _plain(label: str) -> str:
    return label.removesuffix(ADAPTIVE).removesuffix(REFRAMED)


def _failed(run: Report, names: Sequence[str]) -> Iterator[str]:
    return (f"the check {one.name} failed" for one in run.checks if one.status == "failed" and one.name in names)


def _entry(contender: Contender, seeds: Sequence[_Exposure]) -> Entry:
    first, accuracy = seeds[0], Spread.of([seed.accuracy for seed in seeds])
    interval = min(seed.interval[0] for seed in seeds), max(seed.interval[1] for seed in seeds)
    if len(seeds) > 1 and first.ranks is not None:
        interval = line_up_score(_ranks(seeds), first.candidates, len(first.attacks)).interval
    images = contender.runs[0].model.accuracy_of
    return Entry(
        label=contender.label,
        role=contender.role,
        audits=[run.provenance.audit_id for run in contender.runs],
        accuracy=accuracy,
        accuracy_interval=bounded_interval((np.arange(images) < round(images * accuracy.mean)).astype(float))
        if images
        else None,
        score=Spread.of([seed.score for seed in seeds]),
        interval=interval,
        grade=worst(seed.grade for seed in seeds),
        attacks={
            attack: {
                name: Spread.of([seed.attacks[attack][name] for seed in seeds])
                for name in figures
                if all(name in seed.attacks.get(attack, {}) for seed in seeds)
            }
            for attack, figures in first.attacks.items()
        },
        doubts=list(dict.fromkeys(doubt for seed in seeds for doubt in seed.doubts)),
    )


def _inaccurate(contender: Contender) -> list[str]:
    return list({doubt for run in contender.runs for doubt in _failed(run, ["model-is-accurate"])})


def _ranks(seeds: Sequence[_Exposure]) -> Integers:
    return np.array([seed.ranks for seed in seeds])


def weigh(contenders: Sequence[Contender], split: str | None) -> tuple[list[Entry], int]:
    """The entries with their tests, and how many people or inputs each was tested on."""
    exposures = [[_of_split(run, split) if split else _of_inversion(run) for run in one.runs] for one in contenders]
    plain, *others = entries = list(map(_entry, contenders, exposures, strict=True))
    if not _inaccurate(contenders[0]):  # a model that has learnt nothing leaks nothing
        for entry, contender in zip(entries, contenders, strict=True):
            entry.doubts += _inaccurate(contender)
    if exposures[0][0].ranks is not None:  # a higher rank is less exposed, and its logarithm has more power than hits
        before, *afters = (-np.log(_ranks(seeds)).mean(0) for seeds in exposures)
        for entry, p_value in zip(others, holm([lower_p_value(after, before) for after in afters]), strict=True):
            entry.p_value = p_value
    for entry, seeds in zip(others, exposures[1:], strict=True):
        shown = entry.interval[1] < plain.interval[0] if entry.p_value is None else entry.p_value < LEVEL
        entry.helps = shown and not entry.doubts and all(seed.score < plain.score.mean for seed in seeds)
    trusted = [entry for entry in entries if not entry.doubts or entry is plain]
    for entry in trusted:
        entry.on_front = not any(_beats(other, entry) for other in trusted)
    return entries, exposures[0][0].tested


def _beats(one: Entry, other: Entry) -> bool:
    gains = one.accuracy.mean - other.accuracy.mean, other.score.mean - one.score.mean
    return min(gains) >= 0 < max(gains)
