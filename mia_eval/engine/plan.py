"""Everything about an audit that is settled, and checked, before any attack runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from mia_eval.engine.cast import Cast
from mia_eval.engine.images import Data
from mia_eval.engine.inversion import choose_classes
from mia_eval.engine.reconstruction import choose_splits
from mia_eval.engine.second_models import open_peer
from mia_eval.engine.store import check_folder
from mia_eval.engine.subject import Subject, open_subject
from mia_eval.engine.templates import enrol, with_templates
from mia_eval.networks.opening import Model
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource
from mia_eval.profile.overrides import Overrides, parse_overrides
from mia_eval.profile.schema import Profile
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath
from mia_eval.support.host import Host


@dataclass(frozen=True)
class Request:
    """The arguments of `audit`."""

    model: Model
    profile: StrPath = DEFAULT_PROFILE
    private: StrPath | None = None
    holdout: StrPath | None = None
    public: StrPath | None = None
    out: StrPath | None = None
    set: Overrides = ()
    control: Model | None = None
    seed: int | None = None
    device: str | None = None
    trust_model: bool = False
    offline: bool = False
    ray: str | None = None


@dataclass(frozen=True)
class Plan:
    """`given` holds the user's images. `data` is the same, less an embedder's enrolled images and public inputs."""

    source: ProfileSource
    profile: Profile
    cast: Cast
    host: Host
    given: Data
    data: Data
    subject: Subject
    control: Subject | None
    classes: list[int]
    splits: list[str]
    out: Path
    notes: list[str]

    @classmethod
    def make(cls, request: Request, *, dry_run: bool = False) -> Plan:
        model, control, out, trust = request.model, request.control, request.out, request.trust_model
        overrides = dict(parse_overrides(request.set)) | ({} if request.seed is None else {"seed": request.seed})
        source, host = (
            ProfileSource.read(request.profile, overrides),
            Host.choose(request.device, offline=request.offline),
        )
        host = replace(host, purpose="dry run") if dry_run else host
        options = source.for_audit(on_cpu=host.device.type == "cpu", trust=trust)
        Cast.of(options)  # a wrong option shows before any file is read
        stem = type(model).__name__ if isinstance(model, nn.Module) else Path(model).resolve().stem
        folder = Path(out).expanduser() if out is not None else Path("runs") / f"{stem}-{source.name}"
        check_folder(folder)
        data = given = Data.open(options.data, request.private, request.holdout, request.public)
        if control is not None and not data.truth:
            raise InputError("A control model is judged against the private images.", "Give --private too.")
        subject = open_subject(model, options, data, host, trust=trust)
        options, notes = _suited(options, subject)
        if not (options.inversion or options.reconstruction or options.alignment):
            raise InputError("Every section of the audit is switched off.", "Leave inversion or reconstruction on.")
        peer = None if control is None else open_peer(control, subject, options, data, host, trust=trust)
        if subject.info.outputs == "embeddings" and options.inversion:
            enrolled, data = enrol(data, options.seed)
            subject, peer = with_templates(subject, enrolled, host), peer and with_templates(peer, enrolled, host)
        if options.reconstruction:
            data = data.with_inputs(options.reconstruction.images, options.seed)
        return cls(
            source=source,
            profile=options,
            cast=Cast.of(options),
            host=host,
            given=given,
            data=data,
            subject=subject,
            control=peer,
            classes=choose_classes(options.inversion, subject, data, options.seed) if options.inversion else [],
            splits=choose_splits(options.reconstruction, subject) if options.reconstruction else [],
            out=folder,
            notes=notes,
        )


def _suited(profile: Profile, subject: Subject) -> tuple[Profile, list[str]]:
    """The profile without what cannot apply to this kind of model, and a note for each change."""
    changes: dict[str, Any] = {}
    notes, outputs, cuts = [], subject.info.outputs, profile.reconstruction
    if outputs == "labels" and profile.data.classes_are == "people":
        changes["data"] = profile.data.model_copy(update={"classes_are": "categories"})
        notes.append("An image has several labels, so the classes are graded as categories, on memorisation.")
    if outputs == "embeddings" and profile.inversion:
        if profile.data.classes_are != "people":
            raise InputError(
                f"{subject.info.name} has no head, and stolen templates are a risk to people, not to categories.",
                "Give its head with --set model.head_file=FILE, or test its features alone: --set inversion=null",
            )
        changes["papers"] = None
        notes.append("The model has no head, so it is audited for stolen templates. model.head_file takes a head.")
    elif outputs == "embeddings":
        changes["alignment"] = None  # it has no class to take a gradient for
    if subject.output_defense and profile.inversion and profile.inversion.defense:
        raise InputError(
            f"{subject.info.name} carries the defense '{subject.output_defense.name}', and the profile names one too.",
            "Leave inversion.defense out.",
        )
    if outputs == "features":
        changes |= {"inversion": None, "alignment": None}
        notes.append("The model is a client without its server, so only reconstruction is tested.")
    if cuts and (outputs == "features" or subject.defense):
        if cuts.defense and subject.defense:
            raise InputError(
                f"{subject.info.name} carries the defense '{subject.defense.name}', and the profile names one too.",
                "Leave reconstruction.defense out.",
            )
        deployed = list(dict.fromkeys([*subject.info.splits, *cuts.deployed]))
        changes["reconstruction"] = cuts.model_copy(update={"deployed": deployed})
    elif cuts and cuts.splits == "auto" and not (cuts.deployed or subject.info.splits):
        changes["reconstruction"] = None
        notes.append("The model's layers cannot be reached, so no split was tested. Its state dict would allow that.")
    return profile.model_copy(update=changes), notes
