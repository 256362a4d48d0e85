"""A run's folder, and the work units stored in it."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from threading import Lock

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mia_eval.data.pixels import resize, to_float, write_image
from mia_eval.report.findings import Report
from mia_eval.support.errors import InputError
from mia_eval.support.files import PARTIAL, digest, is_disk_full, replacing, write_text
from mia_eval.support.host import Host
from mia_eval.support.rehearsal import clock
from mia_eval.support.resume import Resume
from mia_eval.support.tensors import Tensors, tensors_sha256

FORMAT = 1
_MARK = "README.txt"
_NOTICE = (
    f"mia-eval run folder, format {FORMAT}\n\n"
    "This folder holds private images and reconstructions of them, so only its owner can read it.\n"
    "For a copy that can be shared: mia-eval report THIS_FOLDER --redact --out COPY\n"
)
_PUBLISHED = ("images", "profile.yaml", "report.md", "report.html", "report.json")


@dataclass(frozen=True)
class Unit:
    """A finished piece of work, with the time that it first took."""

    key: str
    tensors: Tensors
    seconds: float


def _checksum(tensors: Tensors) -> Tensor:
    return torch.tensor(list(bytes.fromhex(tensors_sha256(tensors))), dtype=torch.uint8)


def _whole(path: Path) -> Tensors | None:
    """A stored unit, unless it is absent or torn. A power cut can leave a file of the right length with holes."""
    with suppress(OSError, SafetensorError, KeyError):
        stored = load(path.read_bytes())
        if torch.equal(stored.pop("/sha256"), _checksum(stored)):
            return stored
    return None


def check_folder(path: Path, notice: str = _NOTICE, job: str = "audit") -> None:
    """Refuse a place where this job would write among someone else's files."""
    if not path.exists():
        return
    mark = path / _MARK
    is_ours = mark.is_file() and mark.read_bytes().startswith(notice.partition(",")[0].encode())
    if not path.is_dir() or not (is_ours or all(one.name.startswith(PARTIAL) for one in path.iterdir())):
        raise InputError(
            f"{path} already exists, and is not {'an' if job == 'audit' else 'a'} {job}'s folder.",
            "Give --out a new or empty folder.",
        )


def claimed(path: Path, notice: str, job: str) -> AbstractContextManager[object]:
    """Make or reopen a folder that its owner alone can read, and hold its lock."""
    check_folder(path, notice, job)
    try:
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        if not (path / _MARK).exists():
            write_text(path / _MARK, notice)
        return FileLock(path / ".lock", mode=0o600).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another {job} is running in {path}.", "Wait for it, or give another --out.") from None
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"{path} cannot be written: {error.strerror}.", "Give another --out.") from None


def timed(work: Callable[[], Tensors], seed: int) -> Tensors:
    """The work's result as it is stored, with the time that it took."""
    started = clock()
    with torch.random.fork_rng():  # for models and plugins that draw from torch's own generator
        torch.manual_seed(seed)
        made = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in work().items()}
    return made | {"/seconds": torch.tensor(clock() - started)}


@dataclass(frozen=True)
class RunStore:
    path: Path
    host: Host
    seed: int
    shape: tuple[int, int]  # the proportions of the report's pictures
    units: Path
    _locks: dict[str, Lock] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, host: Host, seed: int, shape: tuple[int, int] = (1, 1), units: Path | None = None
    ) -> Iterator[RunStore]:
        """The audits of a sweep share one folder of `units`."""
        with claimed(path, _NOTICE, "audit"):
            store = cls(path, host, seed, shape, units or path / "units")
            shutil.rmtree(store.draft, ignore_errors=True)
            for scratch in [*path.glob(f"{PARTIAL}*"), *store.units.rglob(f"{PARTIAL}*")]:  # left by a killed run
                scratch.unlink(missing_ok=True)
            yield store

    @property
    def draft(self) -> Path:
        """Where the report grows, so that an audit that fails leaves an earlier one whole."""
        return self.path / ".draft"

    def unit(self, determinants: object, work: Callable[[], Tensors]) -> Unit:
        """Do the work, unless its result is stored. `determinants` must cover all that the result depends on."""
        return self.resumable_unit(determinants, lambda _: timed(work, self.seed))

    def resumable_unit(self, determinants: object, work: Callable[[Resume], Tensors]) -> Unit:
        """As `unit`, for work that is `timed` already, and that may keep its state until it is done."""
        key = digest(FORMAT, determinants, self.seed, self.host.device.type, str(torch.__version__))
        path, state = self.units / f"{key}.safetensors", self.units / "unfinished" / key
        with self._locks.setdefault(key, Lock()):  # two attacks that share an artefact may run at once
            if (stored := _whole(path)) is None:
                stored = work(Resume(state))
                with replacing(path) as scratch:
                    scratch.write_bytes(save(stored | {"/sha256": _checksum(stored)}))
                for file in state.parent.glob(f"{key}*"):
                    file.unlink()
        seconds = float(stored.pop("/seconds"))
        return Unit(key, stored, seconds)

    def picture(self, name: str, image: Tensor) -> str:
        """Save a square image for the report, in the shape of the model's inputs, and return its path there."""
        height, width = (max(1, round(image.shape[-1] * one / max(self.shape))) for one in self.shape)
        image = resize(to_float(image)[None], (height, width))[0]
        relative = f"images/{name}.png"
        with replacing(self.draft / relative) as scratch:
            write_image(image, scratch)
        return relative

    def publish(self, audit_id: str) -> Path | None:
        """Put the draft in place. Another audit's report is moved aside, and its new place is returned."""
        shelf = None
        if (self.path / "report.json").exists() and self._published_id() != audit_id:
            shelves = (self.path / "earlier" / str(number) for number in count(1))
            shelf = next(one for one in shelves if not (one / "report.json").exists())  # a killed run may have begun it
            shelf.mkdir(parents=True, exist_ok=True)
            for name in _PUBLISHED:
                if (self.path / name).exists() and not (shelf / name).exists():
                    (self.path / name).rename(shelf / name)
        for name in _PUBLISHED:  # report.json comes last, and so marks a finished run
            source = self.draft / name
            for file in source.rglob("*.png") if name == "images" else [source]:
                place = self.path / file.relative_to(self.draft)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
        shutil.rmtree(self.draft)
        for folder in self.path.glob("**/"):  # so that they stay private when copied out
            folder.chmod(0o700)
        return shelf

    def _published_id(self) -> str | None:
        with suppress(InputError):
            return Report.read(self.path).provenance.audit_id
        return None
