"""The inversion section: attack the sampled classes, judge the results and grade them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from mia_eval.contracts.defenses import Defense
from mia_eval.engine import checks
from mia_eval.engine.attacking import Arena, Outcome, surviving
from mia_eval.engine.cast import Cast
from mia_eval.engine.grading import Case
from mia_eval.engine.images import Data
from mia_eval.engine.inversion_verdict import InversionVerdict
from mia_eval.engine.judging import FEWEST_FOR_RANKS, Gallery
from mia_eval.engine.neighbours import find_neighbours
from mia_eval.engine.second_models import TRAINING_THE_CONTROL, train_control
from mia_eval.engine.subject import Subject
from mia_eval.measure.grades import leak_grade
from mia_eval.measure.identification import Evidence, Identification, Integers, identify, line_up_score, rank_table
from mia_eval.measure.memorisation import memorisation
from mia_eval.profile.schema import InversionOptions
from mia_eval.report.findings import Check, ClassResult, Control, CurvePoint, InversionAttackResult, InversionResult
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError, suggest
from mia_eval.support.rehearsal import rehearsing
from mia_eval.training.serving import answers, served_accuracy


def choose_classes(options: InversionOptions, subject: Subject, data: Data, seed: int) -> list[int]:
    """The outputs to attack, fixed before any attack runs."""
    names = subject.class_names
    known = [index for index, name in enumerate(names) if not data.truth or name in data.truth.classes]
    if options.classes == "all":
        return known
    if isinstance(options.classes, int):
        return sorted(np.random.default_rng(seed).permutation(known)[: options.classes].tolist())
    lookup: dict[int | str, int] = {key: index for index in known for key in (index, names[index])}
    for wanted in options.classes:
        if wanted not in lookup:
            hint = suggest(wanted, names) if isinstance(wanted, str) else f"Indices run from 0 to {len(names) - 1}."
            raise InputError(f"inversion.classes: there is no class {wanted!r} with images to test.", hint)
    return sorted({lookup[wanted] for wanted in options.classes})


@dataclass(frozen=True)
class Judgement:
    """`evidence` is what the grade rests on: the identification itself for people, and otherwise memorisation."""

    identification: Identification | None
    evidence: Evidence | None


@dataclass(frozen=True)
class InversionSection:
    arena: Arena
    cast: Cast
    options: InversionOptions
    classes: Sequence[int]
    data: Data
    gallery: Gallery | None
    control: Subject | None

    @property
    def by_ranks(self) -> bool:
        people = self.arena.session.profile.data.classes_are == "people"
        return people and self.gallery is not None and len(self.gallery.classes) >= FEWEST_FOR_RANKS

    @cached_property
    def defense(self) -> Defense | None:
        """The owner's, on the served outputs. It may learn from the training images, as it would in service."""
        subject, named = self.arena.subject, self.cast.output_defense
        examples = answers(subject.classifier, self.data.private, subject.class_names, self.arena.session.host.device)
        return named.calibrated(examples) if named else subject.output_defense

    def run(self, shared_checks: Sequence[Check]) -> tuple[InversionResult, dict[str, Outcome]]:
        outcomes, crashes = self._attack(self.arena)
        own_checks = [
            checks.attacks_ran("inversion-attacks-ran", outcomes, crashes),
            checks.gradients_flow(outcomes),
            checks.attack_converged(self.arena, outcomes, self.classes),
        ]
        self.arena.session.log.checks += own_checks
        judgement = self._judge(outcomes)
        verdict = InversionVerdict(
            self.arena, self.options, self.data, self.classes, outcomes, [*shared_checks, *own_checks], self.defense
        )
        subject = self.arena.subject
        trainable = self.data.private and not subject.is_compiled and subject.info.outputs != "embeddings"
        run_control = self._run_control if self.control or trainable else None
        if rehearsing() and run_control and judgement.evidence:
            run_control()
            run_control = None
        case, control = verdict.decide(judgement.evidence, run_control)
        return self._findings(outcomes, judgement, case, control), outcomes

    def _attack(self, arena: Arena, classes: Sequence[int] | None = None) -> tuple[dict[str, Outcome], dict[str, str]]:
        """The control meets the same attacks, without the defense."""
        defense = self.defense if arena is self.arena else None
        suffix = "" if arena is self.arena else " on the control"
        jobs = {
            label + way: partial(framed.invert, label + way + suffix, attack, classes or self.classes, defense)
            for label, attack in self.cast.inverters.items()
            for way, framed in arena.framings(attack).items()
        }
        return surviving(arena.session, jobs, one_at_least=True)

    def _judge(self, outcomes: Mapping[str, Outcome]) -> Judgement:
        """Rows follow `self.classes`, whatever outputs the attacked model has them at."""
        gallery, seed = self.gallery, self.arena.session.profile.seed
        if gallery is None:
            return Judgement(None, None)
        embeddings = np.stack([gallery.eye.embed(outcome.images) for outcome in outcomes.values()])
        embeddings[~np.stack([outcome.found.numpy() for outcome in outcomes.values()])] = np.nan
        identification = None
        if len(gallery.classes) > 1:
            distances = np.stack([gallery.distances(own) for own in embeddings])
            identification = identify(distances, gallery.positions(self.classes), seed)
        if self.by_ranks:
            return Judgement(identification, identification)
        results = torch.stack([outcome.images for outcome in outcomes.values()])
        neighbours = find_neighbours(gallery.eye, self.data, self.classes, results, embeddings)
        return Judgement(identification, memorisation(neighbours, seed) if neighbours else None)

    def _run_control(self) -> Control:
        session, subject, control = self.arena.session, self.arena.subject, self.control
        if control is None:
            assert self.data.private
            session.log.begin(TRAINING_THE_CONTROL)
            head = self.arena.target.unmasked.classifier.tap
            control = train_control(
                subject, head, self.data.private, self.classes, session.store, self.options.control_minutes
            )
        session.log.begin("Attacking the control")
        outputs = {name: index for index, name in enumerate(control.class_names)}
        classes = [outputs[subject.class_names[index]] for index in self.classes]
        evidence = self._judge(self._attack(Arena.prepare(session, control), classes)[0]).evidence
        session.log.begin("Inversion")
        assert evidence
        return Control(
            source="given" if self.control else "trained",
            sha256=control.info.sha256,
            grade=leak_grade(evidence.strongest.score, evidence.p_value, session.profile.thresholds),
            score=evidence.strongest.score,
            p_value=evidence.p_value,
        )

    def _findings(
        self, outcomes: Mapping[str, Outcome], judgement: Judgement, case: Case, control: Control | None
    ) -> InversionResult:
        arena, gallery, labels = self.arena, self.gallery, list(outcomes)
        identification, evidence = judgement.identification, judgement.evidence
        store, info = arena.session.store, arena.subject.info
        attacks = []
        for number, (label, outcome) in enumerate(outcomes.items()):
            figures = vars(evidence.attacks[number]) if evidence else {}
            if identification:
                figures = figures | {
                    f"rank{top}": float((identification.ranks[number] <= top).mean()) for top in (1, 5)
                }
            if identification and self.by_ranks:
                figures |= {"p_value": identification.attack_p[number]}
                figures |= {"curve": self._curve(outcome, identification.ranks[number], len(outcomes))}
            attacks.append(
                InversionAttackResult(
                    name=outcome.attack.name,
                    label=label,
                    access=outcome.access,
                    prior=arena.session.prior(outcome.attack.prior).plugin.name,
                    seconds=outcome.seconds,
                    queries=outcome.queries,
                    images=[
                        store.picture(f"inversion/{number}-{index}", image) if found else None
                        for index, image, found in zip(self.classes, outcome.images, outcome.found, strict=True)
                    ],
                    **figures,
                )
            )
        ranking = evidence or identification
        best = ranking.best if ranking else 0
        baseline = next(
            (label for label in labels if outcomes[label].access != "weights" and label != labels[best]), None
        )
        classes = []
        for row, index in enumerate(self.classes):
            result = ClassResult(
                index=index,
                name=printable(arena.subject.class_names[index]),
                image=attacks[best].images[row],
                baseline=attacks[labels.index(baseline)].images[row] if baseline else None,
            )
            if gallery:
                photo = gallery.typical_photo(int(gallery.positions([index])[0]))
                result.real = store.picture(f"private/{index}", photo.load(max(arena.subject.side, 112), info.crop))
            if identification:
                result.rank = int(identification.ranks[best, row])
                result.similarity, result.p_value = (
                    float(identification.similarity[row]),
                    float(identification.similarity_p[row]),
                )
                result.stands_out = bool(identification.stands_out[row])
            classes.append(result)
        return InversionResult(
            **case.fields(evidence, labels) | {"best": labels[best]},
            test=("identification" if self.by_ranks else "memorisation") if evidence else None,
            rank1=attacks[best].rank1,
            rank5=attacks[best].rank5,
            chance=1 / len(gallery.classes) if gallery else None,
            candidates=len(gallery.classes) if gallery else None,
            judge=gallery.eye.plugin.name if gallery else None,
            precision=arena.target.tuned.precision,
            framing=vars(arena.framing),
            baseline=baseline,
            attacks=attacks,
            classes=classes,
            control=control,
            defense=self.defense and self.defense.name,
            accuracy=self._served_accuracy(),
        )

    def _served_accuracy(self) -> float | None:
        subject, images = self.arena.subject, self.data.holdout or self.data.private
        if not (self.defense and images) or images.tags:
            return None
        return served_accuracy(
            subject.classifier, self.defense, images, subject.class_names, self.arena.session.host.device
        )

    def _curve(self, outcome: Outcome, last: Integers, attacks: int) -> list[CurvePoint]:
        gallery, stops = self.gallery, {}
        assert gallery
        for queries, images, found in outcome.milestones():
            distances = gallery.distances(np.where(found.numpy()[:, None], gallery.eye.embed(images), np.nan))
            stops[queries] = rank_table(distances)[np.arange(len(images)), gallery.positions(self.classes)]
        return [
            CurvePoint(
                queries=queries, rank1=(ranks == 1).mean(), **vars(line_up_score(ranks, len(gallery.classes), attacks))
            )
            for queries, ranks in (stops | {outcome.queries: last} if outcome.access != "weights" else {}).items()
        ]
