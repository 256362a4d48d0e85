"""Running attacks as work units. This side of the engine never sees a judge or a private image."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from mia_eval.contracts.attacks import (
    Attack,
    InversionAttack,
    QueryAttack,
    ReconstructionAttack,
)
from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.framing import Framing
from mia_eval.contracts.registry import source_sha256
from mia_eval.engine.framing import search_framing
from mia_eval.engine.session import Session
from mia_eval.engine.store import Unit
from mia_eval.engine.subject import Subject
from mia_eval.engine.work import Ground, InversionGround, Job, ReconstructionGround
from mia_eval.report.findings import REFRAMED
from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError, gist
from mia_eval.support.files import digest, is_disk_full, write_text
from mia_eval.support.rehearsal import rehearsing
from mia_eval.support.tensors import Tensors, tensors_sha256
from mia_eval.target.access import WHITE_BOX, Access, AccessError, Client, Target
from mia_eval.target.cuts import Cut, cut_at

_IMAGES_A_UNIT = 2048
_ROWS_A_UNIT = 128


@dataclass(frozen=True)
class Outcome:
    """An attack's results over all its chunks. `images` are 8-bit, and `found` marks the rows that have one."""

    attack: Attack
    framing: Framing
    tensors: Tensors
    artefacts: Mapping[str, Tensors]
    key: str
    seconds: float
    queries: int
    shared_queries: int  # those of its artefacts

    def milestones(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The queries, images and finds of each earlier result."""
        for prefix in sorted(name.removesuffix("own") for name in self.tensors if name.endswith("/own")):
            shared = self.tensors.get(f"{prefix}shared", [self.shared_queries])[0]
            queries = int(shared + self.tensors[f"{prefix}own"].sum())
            yield queries, self.tensors[f"{prefix}images"], self.tensors[f"{prefix}found"]

    @property
    def images(self) -> Tensor:
        return self.tensors["images"]

    @property
    def found(self) -> Tensor:
        return self.tensors["found"]

    @property
    def access(self) -> Literal["weights", "scores", "labels"]:
        """What an inversion attack needed, in the report's words."""
        declared = self.attack.access
        return "weights" if declared & WHITE_BOX else "scores" if Access.SCORES in declared else "labels"


@dataclass(frozen=True)
class Arena:
    """One model, made ready for attack."""

    session: Session
    subject: Subject
    target: Target
    framing: Framing

    @classmethod
    def prepare(cls, session: Session, subject: Subject) -> Arena:
        target = Target.prepare(subject.classifier, session.probe(subject, 16), bfloat16=session.wants_bfloat16)

        def search() -> Tensors:
            return {"framing": torch.tensor(astuple(search_framing(target, session.probe(subject, 96))))}

        framing = Framing()
        profile = session.profile
        if profile.framing == "search" and (
            profile.inversion or (profile.reconstruction and profile.reconstruction.deployed)
        ):
            found = session.store.unit(
                ("framing", subject.key, target.tuned.precision, session.default_prior.key), search
            )
            framing = (
                framing if rehearsing() else Framing(*(round(one, 3) for one in found.tensors["framing"].tolist()))
            )
        return cls(session, subject, target, framing)

    @property
    def unframed(self) -> Arena:
        return replace(self, framing=Framing())

    def framings(self, attack: Attack) -> dict[str, Arena]:
        """The search can err, so its framing is tried beside the prior's own. The keys are suffixes for labels."""
        own = {"": self.unframed}
        return own | {REFRAMED: self} if self.framing.moves and attack.uses_prior else own

    def inversion_ground(self, attack: Attack, defense: Defense | None = None) -> InversionGround:
        return InversionGround(target=self.target, defense=defense, **self._shared(attack))

    def invert(self, label: str, attack: InversionAttack, classes: Sequence[int], defense: Defense | None) -> Outcome:
        defense = None if attack.access & WHITE_BOX else defense  # someone who holds the weights goes around it
        setting = ("inversion", self.target.tuned.precision, self.target.batch, _key(defense), list(classes))
        return self._carry_out(label, attack, self.inversion_ground(attack, defense), setting, classes)

    def cut(self, split: str) -> Cut:
        classifier, probe = self.target.unmasked.classifier, self.session.probe(self.subject, 2)
        return cut_at(classifier, split, probe, has_server=classifier.outputs != "features")

    def client(self, cut: Cut) -> Client:
        return Client.prepare(cut, self.session.probe(self.subject, 8), bfloat16=self.session.wants_bfloat16)

    def reconstruct(
        self,
        label: str,
        attack: ReconstructionAttack,
        client: Client,
        sent: Tensor,
        defense: Defense | None,
        adapts: bool,
    ) -> Outcome:
        ground = ReconstructionGround(client=client, defense=defense, adapts=adapts, **self._shared(attack))
        features = defense.undo(sent) if defense and ground.undoes else sent
        setting = (client.original.tap, client.tuned.precision, client.batch, _key(defense), ground.undoes)
        return self._carry_out(label, attack, ground, setting, range(len(sent)), features, bool(ground.adaptation))

    def _shared(self, attack: Attack) -> dict[str, Any]:
        session = self.session
        return {
            "prior": session.framed(session.prior(attack.prior), self.subject, self.framing),
            "public": session.public_for(self.subject),
            "host": replace(session.host, keeps_float32=not session.wants_bfloat16),
        }

    def _carry_out(
        self,
        label: str,
        attack: Attack,
        ground: Ground,
        setting: object,
        rows: Sequence[int],
        features: Tensor | None = None,
        adapted: bool = False,
    ) -> Outcome:
        session, budget = self.session, attack.budget if isinstance(attack, QueryAttack) else None
        world = (
            *(self.subject.key, session.prior(attack.prior).key, astuple(self.framing), setting),
            *(session.public.sha256 if session.public else None, ground.host.keeps_float32),
            self.subject.class_names if session.public and Access.SERVER in attack.access else None,
            [weights.sha256 for weights in session.log.weights if weights.role == f"attack {attack.name}"],
        )

        def unit(key: object, job: Job) -> Unit:
            determinants = (world, sorted(job.access), adapted and not job.is_shared, job.limit, key)
            work = partial(session.executor.perform, ground, job, session.profile.seed)
            return session.store.resumable_unit(determinants, work)

        units: list[Unit] = []
        made: dict[str, Tensors] = {}
        shared = 0
        for name, recipe in attack.prepare().items():
            if recipe.access and not recipe.access <= attack.access:
                raise AccessError(f"The artefact '{name}' asks for more than the attack's `access` declares.")
            identity = (type(recipe).__qualname__, recipe.model_dump(mode="json"))
            earlier = dict(made) if recipe.builds_on_earlier else {}
            job = Job(
                task=recipe,
                access=recipe.access or attack.access,
                rows=rows,
                rng=session.streams(identity),
                artefacts=earlier,
                limit=budget and budget - shared,
            )
            units.append(unit((identity, source_sha256(recipe), [one.key for one in units if earlier]), job))
            made[name] = units[-1].tensors
            shared += int(made[name].pop("/queries"))

        inputs = "" if features is None else tensors_sha256({"features": features})
        needs = (attack.spec(), source_sha256(attack), [one.key for one in units], inputs)

        def run(part: slice) -> Unit:
            job = Job(
                task=attack,
                access=attack.access,
                rows=rows[part],
                rng=session.streams(attack.name, rows[part]),
                artefacts=made,
                features=None if features is None else features[part].clone(),
                limit=budget and (budget - shared) // len(rows) * len(rows[part]),
            )
            done = unit((needs, list(job.rows)), job)
            advance(len(job.rows))
            return done

        with progress(label, len(rows)) as advance:
            chunks = session.executor.map([partial(run, part) for part in _chunks(len(rows), attack.width)])
        queries = shared + sum(int(chunk.tensors.pop("/queries")) for chunk in chunks)
        tensors = {name: torch.cat([chunk.tensors[name] for chunk in chunks]) for name in chunks[0].tensors}
        seconds, key = sum(one.seconds for one in units + chunks), digest([one.key for one in units + chunks])
        if not rehearsing():
            note(f"{label}: {seconds:.0f} s, {queries:,} queries")
        return Outcome(attack, self.framing, tensors, made, key, round(seconds, 2), queries, shared)


def surviving(
    session: Session, jobs: Mapping[str, Callable[[], Outcome]], *, one_at_least: bool = False
) -> tuple[dict[str, Outcome], dict[str, str]]:
    """Each attack's outcome, and the error of each that crashed."""

    def attempt(label: str) -> Outcome | BaseException:
        try:
            return jobs[label]()
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or is_disk_full(error):
                raise
            path = session.store.path / "crashes" / f"{digest(label)[:8]}.txt"
            write_text(path, traceback.format_exc())
            note(f"warning: {label} crashed ({_brief(error)}). The traceback is in {path}.", style="yellow")
            return error

    ends = dict(zip(jobs, session.executor.map([partial(attempt, label) for label in jobs]), strict=True))
    errors = {label: end for label, end in ends.items() if isinstance(end, BaseException)}
    if one_at_least and len(errors) == len(jobs):
        raise RuntimeError("Every attack crashed.") from errors.popitem()[1]
    outcomes = {label: end for label, end in ends.items() if isinstance(end, Outcome)}
    return outcomes, {label: _brief(error) for label, error in errors.items()}


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {gist(error)}"


def _chunks(count: int, width: int) -> Iterator[slice]:
    size = max(1, min(_ROWS_A_UNIT, _IMAGES_A_UNIT // width))
    return (slice(start, start + size) for start in range(0, count, size))


def _key(defense: Defense | None) -> object:
    return (defense.spec(), source_sha256(defense), tensors_sha256(defense.calibration)) if defense else None
