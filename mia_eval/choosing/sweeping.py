"""`mia-eval sweep`: train, audit and compare a grid of defenses."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mia_eval.choosing.comparing import write_comparison
from mia_eval.choosing.comparison import Comparison
from mia_eval.choosing.contenders import Contender
from mia_eval.choosing.sweep_file import Arm, SweepFile
from mia_eval.contracts.defenses import SplitDefense
from mia_eval.contracts.registry import source_sha256
from mia_eval.engine.audit import run_audit
from mia_eval.engine.cast import Cast
from mia_eval.engine.images import Data
from mia_eval.engine.plan import Request
from mia_eval.engine.store import check_folder, claimed
from mia_eval.profile.loading import ProfileSource
from mia_eval.profile.overrides import apply_overrides
from mia_eval.profile.schema import DataOptions
from mia_eval.report.findings import Report
from mia_eval.support.console import note
from mia_eval.support.errors import InputError, gist
from mia_eval.support.files import StrPath, digest, is_disk_full
from mia_eval.support.host import Host
from mia_eval.training.job import Job, fresh_start, run_job

_NOTICE = (
    "mia-eval sweep folder, format 1\n\n"
    "models/, runs/ and units/ hold private data, so only this folder's owner can read it.\n"
    "The files beside this one hold figures alone, and can be shared.\n"
)


def sweep(
    file: StrPath,
    out: StrPath,
    *,
    device: str | None = None,
    trust_model: bool = False,
    offline: bool = False,
    ray: str | None = None,
) -> Comparison:
    """Train and audit every model that the file asks for, and compare them. The same call again resumes."""
    options, folder = SweepFile.read(file, trust=trust_model), Path(out).expanduser()
    check_folder(folder, _NOTICE, "sweep")
    host, plain = Host.choose(device, offline=offline), _job(options, Arm("train", "undefended", {}))
    places = options.model_dump(include={"private", "holdout", "public", "profile"})
    request = Request("", **places, device=device, trust_model=trust_model, offline=offline, ray=ray)
    planned = [_Planned.of(options, arm, request, host) for arm in options.arms(plain.epochs, plain.weight_decay)]
    data = Data.open(DataOptions(**plain.data.model_dump()), options.private, options.holdout, options.public)

    contenders, left_out = [], []
    with claimed(folder, _NOTICE, "sweep"):
        for number, one in enumerate(planned, 1):
            try:
                runs = []
                for seed in options.seeds:
                    note(f"Model {number} of {len(planned)}: {one.arm.label}, seed {seed}", style="bold")
                    runs.append(one.carry_out(seed, data, folder, host))
                contenders.append(Contender(one.arm.label, one.arm.role, runs))
            except Exception as error:  # one defense that fails must not cost the others' hours
                if number == 1 or is_disk_full(error):
                    raise
                left_out.append(f"{one.arm.label} failed, and is left out.")  # the cause may name a private file
                cause = error if isinstance(error, InputError) else gist(error)
                note(f"warning: {left_out[-1]} {cause}", style="yellow")
        return write_comparison(contenders, folder, options.most_loss, left_out)


def _job(options: SweepFile, arm: Arm) -> Job:
    given = apply_overrides({"arch": "resnet18", "size": 64}, [*options.train.items(), *arm.train.items()])
    return Job.parse(given | {"defense": arm.defense}, f"the sweep's {arm.label}")


@dataclass(frozen=True)
class _Planned:
    """One arm, checked before any training starts. `start` is the hash of the weights that it starts from."""

    arm: Arm
    job: Job
    start: str | None
    request: Request

    @classmethod
    def of(cls, options: SweepFile, arm: Arm, request: Request, host: Host) -> _Planned:
        job = _job(options, arm)
        plugin, overrides = job.plugin(), _overrides(options, job)
        if isinstance(plugin, SplitDefense):
            if not options.split or plugin.split not in (None, *options.split):
                raise InputError(
                    f"{arm.label} defends a split point, and all models must be cut alike.",
                    "Name the module once, in the sweep's key `split`.",
                )
            plugin = plugin.model_copy(update={"split": options.split[0]})
        elif plugin and not plugin.overrides("loss", "training_step"):  # the undefended model serves
            overrides["inversion.defense"], plugin = plugin.spec(), None
        job = job.model_copy(update={"defense": plugin and plugin.spec()})
        source = ProfileSource.read(request.profile, overrides)
        Cast.of(source.for_audit(on_cpu=host.device.type == "cpu", trust=request.trust_model))
        return cls(arm, job, fresh_start(job, 2, host)[2], replace(request, set=overrides))

    def carry_out(self, seed: int, data: Data, folder: Path, host: Host) -> Report:
        job = self.job.model_copy(update={"seed": seed})
        lessons = [images and images.sha256 for images in (data.private, data.public)]
        key = digest(job.model_dump(mode="json"), self.start, lessons, source_sha256(job.plugin()), host.device.type)
        model = folder / "models" / f"{_slug(job.defense['name'] if job.defense else 'plain')}-{seed}-{key[:12]}.pt"
        if not model.exists():
            assert data.private
            run_job(job, data.private, None, data.public, model, host)
        out = folder / "runs" / f"{_slug(self.arm.label)}-{digest(self.arm.label)[:4]}-{seed}"
        return run_audit(replace(self.request, model=model, out=out), folder / "units")


def _overrides(options: SweepFile, job: Job) -> dict[str, Any]:
    """What turns the profile into one that measures just what a comparison can use."""
    profile = ProfileSource.read(options.profile).resolve()
    overrides = {f"data.{key}": value for key, value in job.data.model_dump(exclude_none=True).items()}
    if options.split:
        overrides |= {"reconstruction.splits": options.split, "reconstruction.deployed": options.split}
    elif not (profile.reconstruction and profile.reconstruction.deployed):
        overrides["reconstruction"] = None
    if profile.inversion and not (profile.papers and profile.papers.accuracy):
        overrides["papers.accuracy"] = "classifier"
    if options.attacks:
        overrides["inversion.attacks" if profile.inversion else "reconstruction.attacks"] = options.attacks
    return {key: value for key, value in overrides.items() if key not in options.set} | options.set


def _slug(label: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", label.lower())[:40].strip("-.") or "model"
