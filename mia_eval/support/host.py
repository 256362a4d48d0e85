"""The machine that an audit runs on: its device, and its way to published weights."""

import os
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Literal

import torch
from platformdirs import user_cache_path

from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError, Unavailable, gist
from mia_eval.support.files import digest, file_sha256, is_disk_full, replacing, write_text
from mia_eval.support.resume import Resume

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Weights:
    """Where a set of weights came from, for the report."""

    source: str
    licence: str
    sha256: str

    @classmethod
    def of(cls, path: Path, licence: str, source: str | None = None, *, also: str | None = None) -> Weights:
        """`also` names a second file that belongs with it."""
        sha256 = file_sha256(path)
        return cls(
            source or path.name, licence, digest(sha256, file_sha256(Path(also).expanduser())) if also else sha256
        )


@dataclass(frozen=True)
class Host:
    """`purpose` is `fetch` where weights are loaded for another machine. In a dry run, nothing is downloaded."""

    device: torch.device
    offline: bool = False
    purpose: Literal["audit", "fetch", "dry run"] = "audit"
    keeps_float32: bool = False
    resume: Resume = field(default_factory=Resume, compare=False)  # where a long training job may keep its state
    missing: list[str] = field(default_factory=list, compare=False)  # the downloads that were wanted and not made

    @classmethod
    def choose(cls, device: str | None = None, *, offline: bool = False) -> Host:
        """Use the named device, or else the first of CUDA, MPS and the CPU that is present."""
        if device in (None, "auto"):
            device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        try:
            return cls(torch.zeros(1, device=device).add(1).device, offline)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(
                f"The device '{device}' cannot be used: {gist(error)}", "Use cpu, mps or cuda:N, or leave --device out."
            ) from None

    @property
    def has_bfloat16(self) -> bool:
        """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_capability(self.device)[0] >= 8
        return self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    @property
    def uses_bfloat16(self) -> bool:
        return self.has_bfloat16 and not self.keeps_float32

    def autocast(self) -> torch.autocast:
        """For training: bfloat16 where the hardware has it."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)

    def download(self, url: str, *, licence: str) -> Path:
        """The cached copy of a published file, fetched if need be."""
        name = url.rsplit("/", 1)[-1]
        path = cache_folder() / "downloads" / digest(url)[:16] / name
        checksum = path.with_name(f"{name}.sha256")
        if path.is_file() and (not checksum.is_file() or checksum.read_bytes() == file_sha256(path).encode()):
            return path
        cure = f"Download {url} elsewhere, and give its path as the option `weights`."

        def stated_size() -> int:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                return int(response.headers.get("Content-Length", 0))

        self._permit(name, licence, stated_size, cure)
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, replacing(path) as scratch:
                size = int(response.headers.get("Content-Length", 0))
                if response.headers.get_content_type() == "text/html":
                    raise OSError("the server sent a web page instead")
                note(f"Downloading {_described(name, size, licence)}.")
                with scratch.open("wb") as file, progress(name, size) as advance:
                    while block := response.read(1 << 20):
                        advance(file.write(block))
                if scratch.stat().st_size < size:
                    raise OSError("the transfer was cut short")
                write_text(checksum, file_sha256(scratch))
        except (OSError, HTTPException) as error:
            raise self._failure(name, error, cure) from None
        return path

    def download_from_hub(self, repository: str, *, licence: str, name: str = "model.safetensors") -> Path:
        """The cached copy of a file on the Hugging Face hub, fetched if need be."""
        import huggingface_hub as hub  # slow to import, and most runs do not need it

        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
        cure = f"Fetch it on a machine with a network (hf download {repository} {name}), and copy the cache."

        def stated_size() -> int:
            return hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_TIMEOUT_SECONDS).size or 0

        self._permit(repository, licence, stated_size, cure)
        try:
            note(f"Downloading {_described(f'{repository}/{name}', stated_size(), licence)}.")
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # the hub's HTTP library, and so its errors, differ between its versions
            raise self._failure(repository, error, cure) from None

    def _permit(self, name: str, licence: str, stated_size: Callable[[], int], cure: str) -> None:
        if not self.offline and self.purpose != "dry run":
            return
        size = 0
        with suppress(Exception):  # the size is a courtesy, and any HTTP library may be behind it
            size = 0 if self.offline else stated_size()
        self.missing.append(_described(name, size, licence))
        why = "the run is offline" if self.offline else "a dry run downloads nothing"
        raise Unavailable(f"{name} is not in the cache, and {why}.", "`mia-eval fetch` fills the cache.", cure)

    def _failure(self, name: str, error: Exception, cure: str) -> Exception:
        if is_disk_full(error):
            return error
        self.missing.append(name)
        return Unavailable(f"{name} could not be downloaded ({getattr(error, 'reason', None) or gist(error)}).", cure)


def cache_folder() -> Path:
    return Path(os.environ.get("MIA_EVAL_CACHE") or user_cache_path("mia-eval"))


def _described(name: str, size: int, licence: str) -> str:
    return f"{name} ({f'{size / 1e6:.0f} MB' if size else 'size not given'}). Licence: {licence}"
