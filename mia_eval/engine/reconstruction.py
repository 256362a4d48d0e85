"""The reconstruction section: rebuild inputs from the features at each split, judge the results and grade them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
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
from mia_eval.engine.subject import Subject
from mia_eval.measure import similarity
from mia_eval.measure.grades import leak_grade, worst
from mia_eval.measure.identification import Identification, identify
from mia_eval.measure.intervals import Floats, mean_interval
from mia_eval.profile.schema import ReconstructionOptions
from mia_eval.report.findings import Check, Pair, ReconstructionAttackResult, ReconstructionResult, SplitResult
from mia_eval.support.console import note
from mia_eval.support.errors import InputError, Unavailable
from mia_eval.target.access import Client
from mia_eval.target.layers import in_depth_order, is_whole_cut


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
    def choose(cls, count: int, data: Data, people: Gallery | None, seed: int) -> "Inputs":
        rng = np.random.default_rng([seed, 1])
        if people and len(people.classes) >= FEWEST_FOR_RANKS:
            probes = people.probes(
                data.holdout if data.private else None, rng.permutation(people.classes).tolist(), rng
            )
            if len(probes) >= FEWEST_FOR_RANKS:
                return cls(
                    "holdout" if data.holdout else "private", list(probes.values())[:count], list(probes)[:count]
                )
        images = data.holdout or data.private or data.public or ImageSet.samples()
        photos = [images.photos[index] for index in rng.permutation(len(images.photos))[:count]]
        return cls(
            "holdout" if data.holdout else "private" if data.private else "public" if data.public else "samples", photos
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

    @cached_property
    def truths(self) -> Tensor:
        return load_photos(self.inputs.photos, self.arena.subject.side, self.arena.subject.info.crop) / 255

    @cached_property
    def _thumbnails(self) -> Floats:
        return similarity.ssim(resize(resize(self.truths, 4), self.arena.subject.side), self.truths)

    @cached_property
    def _lpips(self) -> Callable[[Tensor, Tensor], Floats] | None:
        session, wanted = self.arena.session, self.options.lpips
        if wanted is False:
            return None
        try:
            distance, weights = similarity.load_lpips(session.host, None if wanted is True else wanted)
        except Unavailable as error:
            note(f"warning: {error}", style="yellow")
            session.log.note("LPIPS is left out, as its weights were not to be had.")
            return None
        session.log.used("LPIPS", weights)
        return distance

    def run(self, shared_checks: Sequence[Check]) -> ReconstructionResult:
        session = self.arena.session
        pictures = [
            session.store.picture(f"reconstruction/input-{row}", image) for row, image in enumerate(self.truths)
        ]
        splits = [self._split(number, split, pictures, shared_checks) for number, split in enumerate(self.splits)]
        deployed = [split.grade for split in splits if split.deployed]
        prior = session.framed(session.default_prior, self.arena.subject, Framing())
        typical = prior.images(prior.sample(session.streams("floor"), 1, truncation=0.0)).cpu()
        return ReconstructionResult(
            grade=worst(deployed) if deployed else None,
            inputs=self.inputs.source,
            matched_to="other photographs" if self.inputs.positions else "inputs",
            candidates=self._candidates,
            judge=self.eye.plugin.name if self.eye else None,
            floor_ssim=similarity.ssim(typical.expand_as(self.truths), self.truths).mean(),
            thumbnail_ssim=self._thumbnails.mean(),
            splits=splits,
        )

    @property
    def _candidates(self) -> int:
        return len(self.gallery.classes) if self.gallery and self.inputs.positions else len(self.truths)

    def _attack(self, client: Client, defense: Defense | None) -> tuple[dict[str, Outcome], dict[str, str], Tensor]:
        session, split = self.arena.session, client.original.tap
        with torch.random.fork_rng():
            torch.manual_seed(session.profile.seed)
            features = client.send(self.truths.to(session.host.device))
            if defense:
                features = defense.features(features, session.streams("sent", range(len(features))))
        ways = {"": None} | ({" (adaptive)": adapted} if defense and (adapted := defense.adaptation()) else {})
        # A second framing doubles the work, which only a split that counts is worth.
        base = self.arena if split in self.options.deployed else self.arena.unframed
        jobs = {}
        for label, attack in self.cast.reconstructors.items():
            for (framing, arena), (way, loss) in product(base.framings(attack).items(), ways.items()):
                name = label + framing + way
                jobs[name] = partial(arena.reconstruct, f"{name} at {split}", attack, client, features, defense, loss)
        return *surviving(session, jobs), features

    def _identify(self, outcomes: Mapping[str, Outcome]) -> Identification:
        def embed(images: Tensor) -> Floats:
            return self.eye.embed(images) if self.eye else images.flatten(1).double().numpy()

        positions, tables = self.inputs.positions, []
        for outcome in outcomes.values():
            embeddings = embed(outcome.images / 255)
            embeddings[~outcome.found.numpy()] = np.nan
            if self.gallery and positions:
                tables.append(self.gallery.distances(embeddings, positions, self.inputs.photos))
            else:
                tables.append(cdist(embeddings, embed(self.truths)))
        labels = np.array(positions or range(len(self.truths)))
        return identify(np.stack(tables), labels, self.arena.session.profile.seed)

    def _split(self, number: int, split: str, pictures: Sequence[str], shared_checks: Sequence[Check]) -> SplitResult:
        session, client = self.arena.session, self.arena.client(split)
        outcomes, crashes, features = self._attack(client, self.cast.feature_defense)
        ran = checks.attacks_ran(f"reconstruction-attacks-ran-at-{split}", outcomes, crashes)
        if ran.status == "failed":
            session.log.checks.append(ran)
        about = {
            "split": split,
            "deployed": split in self.options.deployed,
            "shape": list(features.shape[1:]),
            "precision": client.tuned.precision,
        }
        if not outcomes:
            case = Case(reasons=[f"Every attack on the features at {split} crashed."], next_steps=[str(ran.cure)])
            return SplitResult(**case.fields(None, []) | about, attacks=[])
        evidence, attacks = self._identify(outcomes), []
        for index, (label, outcome) in enumerate(outcomes.items()):
            images, ranks = outcome.images / 255, evidence.ranks[index]
            ssim = similarity.ssim(images, self.truths)
            saved = [
                session.store.picture(f"reconstruction/{number}-{index}-{row}", image)
                for row, image in enumerate(images)
            ]
            attacks.append(
                ReconstructionAttackResult(
                    name=outcome.attack.name,
                    label=label,
                    ssim=ssim.mean(),
                    ssim_interval=mean_interval(ssim),
                    psnr=similarity.psnr(images, self.truths).mean(),
                    mse=similarity.mse(images, self.truths).mean(),
                    lpips=self._lpips(images, self.truths).mean() if self._lpips else None,
                    rank1=(ranks == 1).mean(),
                    **vars(evidence.attacks[index]),
                    seconds=outcome.seconds,
                    queries=outcome.queries,
                    pairs=[
                        Pair(input=truth, image=image, ssim=value, rank=rank)
                        for truth, image, value, rank in zip(
                            pictures, saved, ssim.tolist(), ranks.tolist(), strict=True
                        )
                    ],
                )
            )
        case = self._grade(split, evidence, attacks, [*shared_checks, ran])
        return SplitResult(**case.fields(evidence, list(outcomes)) | about, attacks=attacks)

    def _grade(
        self,
        split: str,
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
        if self.cast.feature_defense and not self.cast.feature_defense.adaptation():
            case.add("The defense met no attack that adapts to it.", "Give the defense an `adaptation`.")
        if not is_whole_cut(self.arena.target.unmasked.classifier, split, session.probe(self.arena.subject, 1)):
            case.add(
                "A skip connection crosses this cut, and what it carries was not attacked.", "Cut between whole blocks."
            )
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
        if not (outcomes := self._attack(self.arena.client(self.arena.subject.info.splits[0]), None)[0]):
            return False
        evidence = self._identify(outcomes)
        return leak_grade(evidence.strongest.score, evidence.p_value, self.arena.session.profile.thresholds) == "high"
