"""Running attacks as work units. This side of the engine never sees a judge or a private image."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from mia_eval.contracts.attacks import (
    Attack,
    InversionAttack,
    InversionContext,
    ReconstructionAttack,
    ReconstructionContext,
)
from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.framing import Framing
from mia_eval.contracts.registry import source_sha256
from mia_eval.data.pixels import resize, to_bytes
from mia_eval.engine.framing import search_framing
from mia_eval.engine.session import Session
from mia_eval.engine.store import Unit
from mia_eval.engine.subject import Subject
from mia_eval.search.streams import Streams
from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError, gist
from mia_eval.support.files import digest, is_disk_full, write_text
from mia_eval.support.rehearsal import rehearsing
from mia_eval.support.tensors import Tensors, tensors_sha256
from mia_eval.target.access import WHITE_BOX, Access, AccessError, Client, ClientView, Target, TargetView
from mia_eval.target.cuts import Cut, cut_at

T = TypeVar("T")
Own = frozenset[Access] | None  # the access that an artefact declares for itself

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
    def prepare(cls, session: Session, subject: Subject) -> "Arena":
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
    def unframed(self) -> "Arena":
        return replace(self, framing=Framing())

    def framings(self, attack: Attack) -> dict[str, "Arena"]:
        """The search can err, so its framing is tried beside the prior's own. The keys are suffixes for labels."""
        own = {"": self.unframed}
        return own | {" (reframed)": self} if self.framing.moves and attack.uses_prior else own

    def inversion_context(
        self,
        attack: Attack,
        classes: Sequence[int],
        artefacts: Mapping[str, Tensors],
        rng: Streams,
        defense: Defense | None = None,
        access: frozenset[Access] | None = None,
    ) -> InversionContext:
        return InversionContext(
            target=TargetView(
                self.target, access or attack.access, _defender(defense.outputs, rng) if defense else None
            ),
            classes=torch.tensor(classes, device=self.session.host.device),
            **self._shared(attack, artefacts, rng),
        )

    def invert(self, label: str, attack: InversionAttack, classes: Sequence[int], defense: Defense | None) -> Outcome:
        def context(rows: slice, artefacts: Mapping[str, Tensors], rng: Streams, own: Own) -> InversionContext:
            return self.inversion_context(attack, classes[rows], artefacts, rng, defense, own)

        def run(ready: InversionContext, _: slice) -> Tensors:
            result = attack.run(ready)
            tensors = self._finished(result.images, len(ready.classes))
            if result.candidates is not None:
                candidates = resize(result.candidates.flatten(0, 1), self.subject.side)
                tensors["candidates"] = to_bytes(candidates).unflatten(0, result.candidates.shape[:2])
            if result.descent:
                tensors |= {"losses": result.descent.losses, "live": result.descent.live}
            return tensors if result.path is None else tensors | {"path": result.path}

        setting = ("inversion", self.target.tuned.precision, self.target.batch, _key(defense), list(classes))
        return self._carry_out(label, attack, setting, classes, context, run, lambda ready: ready.target.queries)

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
        """An attacker who `adapts` undoes what can be undone, of the sent features and of every query's answer."""
        undoes = adapts and defense is not None and defense.overrides("undo")
        adaptation = defense.adaptation() if adapts and defense else None
        features = defense.undo(sent) if defense and undoes else sent

        def defend(values: Tensor, rng: Streams) -> Tensor:
            assert defense
            return defense.undo(defense.features(values, rng)) if undoes else defense.features(values, rng)

        def context(_: slice, artefacts: Mapping[str, Tensors], rng: Streams, own: Own) -> ReconstructionContext:
            view = ClientView(client, own or attack.access, _defender(defend, rng) if defense else None)
            mismatch = adaptation if adaptation and not own else feature_error
            return ReconstructionContext(client=view, mismatch=mismatch, **self._shared(attack, artefacts, rng))

        def run(ready: ReconstructionContext, rows: slice) -> Tensors:
            return self._finished(attack.run(ready, features[rows].clone()), len(features[rows]))

        setting = (client.original.tap, client.tuned.precision, client.batch, _key(defense), undoes)
        inputs, rows = tensors_sha256({"features": features}), range(len(features))
        return self._carry_out(
            label, attack, setting, rows, context, run, lambda ready: ready.client.queries, inputs, bool(adaptation)
        )

    def _shared(self, attack: Attack, artefacts: Mapping[str, Tensors], rng: Streams) -> dict[str, Any]:
        session, device = self.session, self.session.host.device
        return {
            "prior": session.framed(session.prior(attack.prior), self.subject, self.framing),
            "public": session.public_for(self.subject),
            "artefacts": {
                name: {key: value.to(device) for key, value in made.items()} for name, made in artefacts.items()
            },
            "rng": rng,
        }

    def _finished(self, images: Tensor, count: int) -> Tensors:
        if images.dim() != 4 or images.shape[:2] != (count, 3):
            raise ValueError(f"The attack returned shape {tuple(images.shape)}, where {count}×3×H×W was due.")
        found = images.flatten(1).isfinite().all(1)
        return {"images": to_bytes(resize(images.float(), self.subject.side)), "found": found}

    def _carry_out(
        self,
        label: str,
        attack: Attack,
        setting: object,
        rows: Sequence[int],
        context: Callable[[slice, Mapping[str, Tensors], Streams, Own], T],
        run: Callable[[T, slice], Tensors],
        queries: Callable[[T], int],
        inputs: str = "",
        adapted: bool = False,
    ) -> Outcome:
        session = self.session
        world = (
            *(self.subject.key, session.prior(attack.prior).key, astuple(self.framing), setting),
            session.public.sha256 if session.public else None,
            self.subject.class_names if session.public and Access.SERVER in attack.access else None,
        )

        def unit(
            key: object,
            part: slice,
            rng: Streams,
            work: Callable[[T], Tensors],
            given: Mapping[str, Tensors],
            own: Own = None,
        ) -> Unit:
            def counted() -> Tensors:
                ready = context(part, given, rng, own)
                return {**work(ready), "/queries": torch.tensor(queries(ready))}

            units.append(session.store.unit((world, sorted(own or attack.access), adapted and not own, key), counted))
            spent.append(int(units[-1].tensors.pop("/queries")))
            return units[-1]

        units: list[Unit] = []
        spent: list[int] = []
        made: dict[str, Tensors] = {}
        for name, recipe in attack.prepare().items():
            if recipe.access and not recipe.access <= attack.access:
                raise AccessError(f"The artefact '{name}' asks for more than the attack's `access` declares.")
            identity = (type(recipe).__qualname__, recipe.model_dump(mode="json"))
            earlier = dict(made) if recipe.builds_on_earlier else {}
            needs = (identity, source_sha256(recipe), [one.key for one in units if earlier])
            made[name] = unit(
                needs, slice(None), session.streams(identity), recipe.make, earlier, recipe.access
            ).tensors
        chunks = []
        with progress(label, len(rows)) as advance:
            for part in _chunks(len(rows), attack.width):
                key = (
                    attack.spec(),
                    source_sha256(attack),
                    [one.key for one in units[: len(made)]],
                    inputs,
                    list(rows[part]),
                )
                rng = session.streams(attack.name, rows[part])
                chunks.append(unit(key, part, rng, lambda ready, part=part: run(ready, part), made).tensors)  # type: ignore[misc]
                advance(len(rows[part]))
        tensors = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        seconds = sum(one.seconds for one in units)
        if not rehearsing():
            note(f"{label}: {seconds:.0f} s, {sum(spent):,} queries")
        return Outcome(
            attack, self.framing, tensors, made, digest([one.key for one in units]), round(seconds, 2), sum(spent)
        )


def surviving(
    session: Session, jobs: Mapping[str, Callable[[], Outcome]], *, one_at_least: bool = False
) -> tuple[dict[str, Outcome], dict[str, str]]:
    """Each attack's outcome, and the error of each that crashed."""
    outcomes, crashes = {}, {}
    for label, job in jobs.items():
        try:
            outcomes[label] = job()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            crashes[label] = f"{type(error).__name__}: {gist(error)}"
            if is_disk_full(error):
                raise
            if one_at_least and len(crashes) == len(jobs):
                raise RuntimeError("Every attack crashed.") from error
            path = session.store.path / "crashes" / f"{digest(label)[:8]}.txt"
            write_text(path, traceback.format_exc())
            note(f"warning: {label} crashed ({crashes[label]}). The traceback is in {path}.", style="yellow")
    return outcomes, crashes


def feature_error(candidates: Tensor, sent: Tensor) -> Tensor:
    """The mean squared error over the variance of what was sent, so that one set of weights suits every split."""
    sent = sent.flatten(1)
    return (candidates.flatten(1) - sent).square().mean(1) / sent.var(1, correction=0).clamp_min(1e-20)


def _chunks(count: int, width: int) -> Iterator[slice]:
    size = max(1, min(_ROWS_A_UNIT, _IMAGES_A_UNIT // width))
    return (slice(start, start + size) for start in range(0, count, size))


def _defender(defend: Callable[[Tensor, Streams], Tensor], rng: Streams) -> Callable[[Tensor], Tensor]:
    source = rng[:1].split(1)
    return lambda values: defend(values, source.split(len(values)))


def _key(defense: Defense | None) -> object:
    return (defense.spec(), source_sha256(defense)) if defense else None
