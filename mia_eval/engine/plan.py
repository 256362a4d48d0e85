"""Everything about an audit that is settled, and checked, before any attack runs."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from mia_eval.engine.cast import Cast
from mia_eval.engine.inversion import choose_classes
from mia_eval.engine.reconstruction import choose_splits
from mia_eval.engine.second_models import open_peer
from mia_eval.engine.store import check_folder
from mia_eval.engine.subject import Data, Model, Subject, open_subject
from mia_eval.profile.loading import ProfileSource
from mia_eval.profile.schema import Profile
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath
from mia_eval.support.host import Host


@dataclass(frozen=True)
class Plan:
    source: ProfileSource
    profile: Profile
    cast: Cast
    host: Host
    data: Data
    subject: Subject
    control: Subject | None
    classes: list[int]
    splits: list[str]
    out: Path

    @classmethod
    def make(
        cls,
        model: Model,
        source: ProfileSource,
        data: Data,
        host: Host,
        *,
        control: Model | None,
        out: StrPath | None,
        trust: bool,
    ) -> "Plan":
        profile = source.resolve(on_cpu=host.device.type == "cpu")
        cast = Cast.of(profile)
        if not (profile.inversion or profile.reconstruction or profile.alignment):
            raise InputError("Every section of the audit is switched off.", "Leave inversion or reconstruction on.")
        stem = type(model).__name__ if isinstance(model, nn.Module) else Path(model).stem
        folder = Path(out).expanduser() if out is not None else Path("runs") / f"{stem}-{source.name}"
        check_folder(folder)
        subject = open_subject(model, profile, data, host, trust=trust)
        if control is not None and not data.truth:
            raise InputError("A control model is judged against the private images.", "Give --private too.")
        return cls(
            source=source,
            profile=profile,
            cast=cast,
            host=host,
            data=data,
            subject=subject,
            control=open_peer(control, profile, data, host, trust=trust) if control is not None else None,
            classes=choose_classes(profile.inversion, subject, data, profile.seed) if profile.inversion else [],
            splits=choose_splits(profile.reconstruction, subject) if profile.reconstruction else [],
            out=folder,
        )
