"""The machine that an audit runs on: its device, and its way to published weights."""

import os
import urllib.request
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import torch
from platformdirs import user_cache_path

from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError, Unavailable, gist
from mia_eval.support.files import digest, file_sha256, replacing

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Weights:
    """Where a set of weights came from, for the report."""

    source: str
    licence: str
    sha256: str

    @classmethod
    def of(cls, path: Path, licence: str, source: str | None = None) -> "Weights":
        return cls(source or path.name, licence, file_sha256(path))


@dataclass(frozen=True)
class Host:
    device: torch.device
    offline: bool = False

    @classmethod
    def choose(cls, device: str | None = None, *, offline: bool = False) -> "Host":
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

    def download(self, url: str, *, licence: str) -> Path:
        """The cached copy of a published file, fetched if need be."""
        name = url.rsplit("/", 1)[-1]
        cache = Path(os.environ.get("MIA_EVAL_CACHE") or user_cache_path("mia-eval"))
        path = cache / "downloads" / digest(url)[:16] / name
        if path.is_file():
            return path
        cure = f"Download {url} elsewhere, and give its path as the option `weights`."
        if self.offline:
            raise Unavailable(f"{name} is not in the cache, and the run is offline.", cure)
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, replacing(path) as scratch:
                size = int(response.headers.get("Content-Length", 0))
                if response.headers.get_content_type() == "text/html":
                    raise OSError("the server sent a web page instead")
                _announce(name, size, licence)
                with scratch.open("wb") as file, progress(name, size) as advance:
                    while block := response.read(1 << 20):
                        advance(file.write(block))
                if scratch.stat().st_size < size:
                    raise OSError("the transfer was cut short")
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise Unavailable(f"{name} could not be downloaded ({reason}).", cure) from None
        return path

    def download_from_hub(self, repository: str, *, licence: str, name: str = "model.safetensors") -> Path:
        """The cached copy of a file on the Hugging Face hub, fetched if need be."""
        import huggingface_hub as hub  # slow to import, and most runs do not need it

        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
        cure = f"Fetch it on a machine with a network (hf download {repository} {name}), and copy the cache."
        if self.offline:
            raise Unavailable(f"{repository} is not in the cache, and the run is offline.", cure)
        try:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_TIMEOUT_SECONDS).size
            _announce(repository, size or 0, licence)
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # the hub's HTTP library, and so its errors, differ between its versions
            raise Unavailable(f"{repository} could not be downloaded ({gist(error)}).", cure) from None


def true_float32() -> AbstractContextManager[object]:
    """By default, CUDA rounds the inputs of a float32 convolution to TF32's ten bits."""
    return torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)


def _announce(name: str, size: int, licence: str) -> None:
    note(f"Downloading {name} ({f'{size / 1e6:.0f} MB' if size else 'size not given'}). Licence: {licence}.")
