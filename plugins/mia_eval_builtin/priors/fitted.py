"""What the priors that `prior fit` makes have in common: their training images, and their files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mia_eval.sdk import ImageSet, InputError, Tensors, load_photos

FORMAT = 1
LICENCE = "that of the images it was fitted to"
_MOST_VALUES = 1 << 32  # a larger set is sampled down to this


def network_size(side: int) -> int:
    """The power of two, up to 64, at which a generator is trained on demand for a model of this side."""
    return min(64, 1 << max(4, (side - 1).bit_length()))


def training_pixels(images: ImageSet, size: int, kind: str) -> Tensor:
    if size & (size - 1):
        raise InputError(f"A {kind}'s size must be a power of two, not {size}.", "Try --size 64.")
    count = min(len(images.photos), _MOST_VALUES // (3 * size**2))
    return load_photos((images.photos[at * len(images.photos) // count] for at in range(count)), size)


def drawn_from(pixels: Tensor, count: int, mirror: bool, device: torch.device) -> Tensor:
    images = pixels[torch.randint(len(pixels), (count,))].to(device) / 255
    return torch.where(torch.rand(count, 1, 1, 1).to(device) < 0.5 * mirror, images.flip(-1), images)


def write_fitted(kind: str, tensors: Tensors, path: Path, **about: Any) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"The {kind}'s training diverged.", "Try a larger batch: --set batch=64")
    metadata = {"mia_eval": json.dumps({"kind": kind, "format": FORMAT, **about})}
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)


def read_fitted(kind: str, path: Path) -> tuple[Tensors, str]:
    """The tensors and their licence."""
    try:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["mia_eval"])
            if (about["kind"], about["format"]) != (kind, FORMAT):
                raise InputError(
                    f"{path} is a {about['kind']} prior in format {about['format']}.",
                    f"This reads {kind} priors in format {FORMAT}. Upgrade mia-eval, or fit the prior again.",
                )
            return {name: file.get_tensor(name) for name in file.keys()}, about["licence"]  # noqa: SIM118
    except SafetensorError, LookupError, TypeError, ValueError:
        raise not_whole(kind, path) from None


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def not_whole(kind: str, path: Path) -> InputError:
    return InputError(f"{path} is not a whole {kind} prior.", f"Make one with: mia-eval prior fit --kind {kind}")


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}
