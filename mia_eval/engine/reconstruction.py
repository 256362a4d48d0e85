"""The reconstruction section: rebuild inputs from the features at each split, judge the results and grade them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product, takewhile
from typing import Literal

import numpy as np
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from torch import Tensor

from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.framing import Framing
from mia_eval.data.pixels import resize
from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.engine import checks
from mia_eval.engine.attacking import Arena, Outcome, surviving
from mia_eval.engine.cast import Cast
from mia_eval.engine.grading import Case, common_doubts, p_text
from mia_eval.engine.images import Data
from mia_eval.engine.judging import FEWEST_FOR_RANKS, Eye, Gallery
from mia_eval.engine.likeness import Likeness, nearest_in_prior
from mia_eval.engine.subject import Subject
from mia_eval.engine.tradeoffs import costs, effects
from mia_eval.measure import similarity
from mia_eval.measure.grades import leak_grade, worst
from mia_eval.measure.identification import Identification, identify
from mia_eval.measure.intervals import Floats
from mia_eval.profile.schema import ReconstructionOptions
from mia_eval.report.findings import (
    ADAPTIVE,
    Check,
    Pair,
    Rebuilt,
    ReconstructionAttackResult,
    ReconstructionResult,
    SplitResult,
)
from mia_eval.support.errors import InputError
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.access import Client
from mia_eval.target.cuts import Cut
from mia_eval.target.layers import auto_splits, in_depth_order


def choose_splits(options: ReconstructionOptions, subject: Subject) -> list[str]:
    named = subject.info.splits if options.splits == "auto" else options.splits
    if not (named or options.deployed):
        raise InputError(
            "There is no split point to attack.", "Name one in reconstruction.splits, or --set reconstruction=null"
        )
    return in_depth_order([*named, *options.deployed], subject.layers)


@dataclass(frozen=True)
class Inputs:
    """The images that a client sends. With `positions`, each is of another person in the gallery."""

    source: Literal["holdout", "private", "public", "samples"]
    photos: Sequence[Photo]
    positions: Sequence[int] | None = None

    @classmethod
    def choose(cls, count: int, data: Data, people: Gallery | None, seed: int) -> Inputs:
        rng = np.random.default_rng([seed, 1])
        if people and len(people.classes) >= FEWEST_FOR_RANKS:
            probes = people.probes(
                data.holdout if data.private else None, rng.permutation(people.classes).tolist(), rng
            )
            if len(probes) >= FEWEST_FOR_RANKS:
                return cls(
                    "holdout" if data.holdout else "private", list(probes.values())[:count], list(probes)[:count]
                )
        images = data.holdout or data.private or data.inputs or ImageSet.samples()
        photos = [images.photos[index] for index in rng.permutation(len(images.photos))[:count].tolist()]
        return cls(
            "holdout" if data.holdout else "private" if data.private else "public" if data.inputs else "samples", photos
        )


@dataclass(frozen=True)
class ReconstructionSection:
    arena: Arena
    cast: Cast
    options: ReconstructionOptions
    splits: Sequence[str]
    inputs: Inputs
    eye: Eye | None
    gallery: Gallery | None
    data: Data

    @cached_property
    def truths(self) -> Tensor:
        return load_photos(self.inputs.photos, self.arena.subject.side, self.arena.subject.info.crop) / 255

    @cached_property
    def _thumbnails(self) -> Floats:
        return similarity.ssim(resize(resize(self.truths, 4), self.arena.subject.side), self.truths)

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness.of(self.truths, self.options, self.arena.session)

    def _defense(self, split: str) -> Defense | None:
        defense = self.arena.subject.defense or self.cast.feature_defense
        return defense if getattr(defense, "split", None) in (None, split) else None

    def run(self, shared_checks: Sequence[Check]) -> ReconstructionResult:
        session, likeness = self.arena.session, self._likeness  # a wrong file of weights shows before any attack
        pictures = [
            session.store.picture(f"reconstruction/input-{row}", image) for row, image in enumerate(likeness.truths)
        ]
        splits = [self._split(number, split, pictures, shared_checks) for number, split in enumerate(self.splits)]
        deployed = [split.grade for split in splits if split.deployed]
        prior = session.framed(session.default_prior, self.arena.subject, Framing())
        typical = prior.images(prior.sample(session.streams("floor"), 1, truncation=0.0)).cpu()
        truths, rng = self.truths.to(session.host.device), session.streams("ceiling", range(len(self.truths)))
        key = ("ceiling", session.default_prior.key, tensors_sha256({"images": truths}))
        nearest = session.store.unit(key, lambda: {"images": nearest_in_prior(prior, truths, rng)}).tensors["images"]
        floor = self._reference(typical.expand_as(self.truths))
        unbroken = list(
            takewhile(lambda split: split.attacks and split.grade not in ("moderate", "high"), reversed(splits))
        )
        return ReconstructionResult(
            floor=floor,
            ceiling=self._reference(nearest),
            shallowest_unbroken=unbroken[-1].split if unbroken else None,
            grade=worst(deployed) if deployed else None,
            inputs=self.inputs.source,
            matched_to="other photographs" if self.inputs.positions else "inputs",
            candidates=self._candidates,
            judge=self.eye.plugin.name if self.eye else None,
            floor_ssim=floor.ssim,
            thumbnail_ssim=self._thumbnails.mean(),
            splits=splits,
        )

    def _reference(self, images: Tensor) -> Rebuilt:
        evidence = self._match([(images, torch.ones(len(images), dtype=torch.bool))])
        return Rebuilt(
            **self._likeness.figures(images), rank1=(evidence.ranks[0] == 1).mean(), **vars(evidence.strongest)
        )

    @property
    def _candidates(self) -> int:
        return len(self.gallery.classes) if self.gallery and self.inputs.positions else len(self.truths)

    def _attack(self, client: Client, defense: Defense | None) -> tuple[dict[str, Outcome], dict[str, str], Tensor]:
        session, split = self.arena.session, client.original.tap
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(session.profile.seed)
            features = client.send(self.truths.to(session.host.device))
            if defense:
                features = defense.features(features, session.streams("sent", range(len(features))))
        # A second framing doubles the work, which only a split that counts is worth.
        base = self.arena if split in self.options.deployed else self.arena.unframed
        jobs = {}
        for label, attack in self.cast.reconstructors.items():
            adapts = defense and (defense.overrides("undo") or (attack.uses_mismatch and defense.adaptation()))
            ways = {"": False} | ({ADAPTIVE: True} if adapts else {})
            for (framing, arena), (way, adaptive) in product(base.framings(attack).items(), ways.items()):
                name = label + framing + way
                jobs[name] = partial(
                    arena.reconstruct, f"{name} at {split}", attack, client, features, defense, adaptive
                )
        return *surviving(session, jobs), features

    def _identify(self, outcomes: Mapping[str, Outcome]) -> Identification:
        return self._match([(outcome.images / 255, outcome.found) for outcome in outcomes.values()])

    def _match(self, results: Sequence[tuple[Tensor, Tensor]]) -> Identification:
        """`results` holds each attack's images, and which of them it found."""

        def embed(images: Tensor) -> Floats:
            return self.eye.embed(images) if self.eye else images.flatten(1).double().numpy()

        positions, tables = self.inputs.positions, []
        for images, found in results:
            embeddings = embed(images)
            embeddings[~found.numpy()] = np.nan
            if self.gallery and positions:
                tables.append(self.gallery.distances(embeddings, positions, self.inputs.photos))
            else:
                tables.append(cdist(embeddings, embed(self.truths)))
        labels = np.array(positions or range(len(self.truths)))
        return identify(np.stack(tables), labels, self.arena.session.profile.seed)

    def _split(self, number: int, split: str, pictures: Sequence[str], shared_checks: Sequence[Check]) -> SplitResult:
        session, cut, defense = self.arena.session, self.arena.cut(split), self._defense(split)
        client = self.arena.client(cut)
        outcomes, crashes, sent = self._attack(client, defense)
        ran = checks.attacks_ran(f"reconstruction-attacks-ran-at-{split}", outcomes, crashes)
        if ran.status == "failed":
            session.log.checks.append(ran)
        about = {"split": split, "deployed": split in self.options.deployed, "precision": client.tuned.precision}
        about |= costs(self.arena, cut, sent)
        if defense:
            about |= effects(self.arena, cut, defense, client.send(self.truths.to(sent.device)), sent, self.data)
        if not outcomes:
            case = Case(reasons=[f"Every attack on the features at {split} crashed."], next_steps=[str(ran.cure)])
            return SplitResult(**case.fields(None, []) | about, attacks=[])

        evidence, attacks = self._identify(outcomes), []
        for index, (label, outcome) in enumerate(outcomes.items()):
            images, ranks = outcome.images / 255, evidence.ranks[index]
            saved = [
                session.store.picture(f"reconstruction/{number}-{index}-{row}", one) for row, one in enumerate(images)
            ]
            each = zip(pictures, saved, similarity.ssim(images, self.truths).tolist(), ranks.tolist(), strict=True)
            attacks.append(
                ReconstructionAttackResult(
                    name=outcome.attack.name,
                    label=label,
                    adaptive=label.endswith(ADAPTIVE),
                    **self._likeness.figures(images),
                    rank1=(ranks == 1).mean(),
                    **vars(evidence.attacks[index]),
                    seconds=outcome.seconds,
                    queries=outcome.queries,
                    pairs=[Pair(input=truth, image=image, ssim=ssim, rank=rank) for truth, image, ssim, rank in each],
                )
            )
        case = self._grade(split, cut, evidence, attacks, [*shared_checks, ran])
        return SplitResult(**case.fields(evidence, list(outcomes)) | about, attacks=attacks)

    def _grade(
        self,
        split: str,
        cut: Cut,
        evidence: Identification,
        attacks: Sequence[ReconstructionAttackResult],
        all_checks: Sequence[Check],
    ) -> Case:
        session, count = self.arena.session, len(self.truths)
        thresholds = session.profile.thresholds
        owner = "person" if self.inputs.positions else "input"
        finding = (
            f"From the features at {split}, {(evidence.ranks[evidence.best] == 1).sum()} of {count} rebuilt "
            f"inputs were matched to the right {owner} among {self._candidates} ({p_text(evidence.p_value)})."
        )
        grade = leak_grade(evidence.strongest.score, evidence.p_value, thresholds)
        if grade and (self.inputs.positions or self._beats_thumbnails(attacks)):
            return Case(
                grade, [finding], [f"Treat the features at {split} as the images themselves, or cut the model deeper."]
            )

        more = (
            f"--set reconstruction.images={max(thresholds.fewest, 2 * count)}" if count == self.options.images else None
        )
        fair = count >= thresholds.fewest or (bool(self.inputs.positions) and count == self._candidates)
        case = common_doubts(evidence, session, all_checks, fair_sample=fair, more=more)
        if grade:
            case.add("The results are no better than the inputs shrunk to 4×4 pixels, which can be matched too.")
        if split not in self.options.deployed and (self.arena.framing.moves or not session.profile.inversion):
            case.add("The model's own framing is tried at deployed splits only.", "Name it in reconstruction.deployed.")
        if self.inputs.source == "samples":
            case.add(
                "The inputs were sample photographs, not the model's own kind.", "Run again with --holdout IMAGES."
            )
        defense = self._defense(split)
        if defense and defense.overrides("features") and not any(attack.adaptive for attack in attacks):
            case.add(
                "The defense met no attack that adapts to it.", "Give the defense an `adaptation`, and add `glass`."
            )
        if not cut.whole:
            case.add("Something crosses this cut that could not be read, or attacked.", "Cut between whole blocks.")
        if not case.reasons and not self._control_leaks:
            case.add(
                "The same attacks fail on the first block too, undefended, so they are too weak.",
                "Give them more steps.",
            )
        if not case.reasons:
            case.grade = "low"
            finding += f" That is no better than guessing, for the attacks of the profile {session.profile_name}."
        case.reasons.insert(0, finding)
        return case

    def _beats_thumbnails(self, attacks: Sequence[ReconstructionAttackResult]) -> bool:
        wins = max(int((np.array([pair.ssim for pair in attack.pairs]) > self._thumbnails).sum()) for attack in attacks)
        return bool(stats.binom.sf(wins - 1, len(self.truths), 0.5) * len(attacks) < 0.05)

    @cached_property
    def _control_leaks(self) -> bool:
        first = auto_splits(self.arena.subject.layers)[0]
        if not (outcomes := self._attack(self.arena.client(self.arena.cut(first)), None)[0]):
            return False
        evidence = self._identify(outcomes)
        return leak_grade(evidence.strongest.score, evidence.p_value, self.arena.session.profile.thresholds) == "high"
