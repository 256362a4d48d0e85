from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import FrozenLinear, Host, ImageSet, InputError, Prior, PriorPlugin, Weights, load_photos, progress
from mia_eval_builtin.priors import fitted

_BUNDLED = Path(__file__).with_name("faces.safetensors")
_DIRECTIONS = 768
_FEWEST_IMAGES = 20
_MOST_VALUES = 1 << 29  # 2 GB of float32; a larger set is sampled down to this


class LinearPrior(Prior):
    """An image is `mean + latents @ basis`, where the rows are principal directions times their deviations."""

    step_size = 0.05
    is_linear = True

    def __init__(self, mean: Tensor, basis: Tensor, weights: Weights) -> None:
        super().__init__()
        self.shape, self.product = mean.shape, FrozenLinear(basis.T.contiguous(), mean.flatten())
        self.noise_size = len(basis)
        self.weights = weights

    def decode(self, latents: Tensor) -> Tensor:
        return self.product(latents).unflatten(1, self.shape)

    def deviations(self) -> Tensor:
        return self.product.weight.norm(dim=0)


class Linear(PriorPlugin):
    """A Gaussian fitted to public images: their mean and their principal directions.

    It is fitted in seconds, to any kind of image, with `mia-eval prior fit`. One for faces is bundled.
    """

    name = "linear"

    weights: str = Field(
        "faces", description="A file from `prior fit`, `faces` for the bundled one, or `public` to fit one to --public."
    )
    directions: PositiveInt | None = Field(None, description="How many to use (default: all) or to fit (768).")
    mirror: bool = Field(True, description="When fitting, count each image's mirror image too.")
    licence: str = Field(fitted.LICENCE, description="When fitting, what reports will say.")

    def load(self, host: Host) -> Prior:
        bundled = self.weights == "faces"
        path = _BUNDLED if bundled else self.file("a prior made by mia-eval prior fit")
        tensors, licence = fitted.read_fitted(self.name, path)
        try:
            mean, codes, scales = (tensors[name] for name in ("mean", "codes", "scales"))
            basis = codes.view(len(scales), mean.numel())[: self.directions] * scales[: self.directions, None]
        except LookupError, RuntimeError:
            raise fitted.not_whole(self.name, path) from None
        return LinearPrior(mean, basis, Weights.of(path, licence, "the bundled face prior" if bundled else None))

    def fit(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        if len(images.photos) < _FEWEST_IMAGES:
            raise InputError(
                f"{images.name} has {len(images.photos)} images, and a prior needs {_FEWEST_IMAGES} or more.",
                "A few thousand give a good one.",
            )
        order = torch.randperm(len(images.photos), generator=torch.Generator().manual_seed(0))
        parts = []
        chosen = order[: _MOST_VALUES // (3 * size * size * (1 + self.mirror))]
        with progress("Reading the images", len(chosen)) as advance:
            for part in chosen.split(256):
                parts.append(load_photos((images.photos[index] for index in part), size))
                advance(len(part))
        pixels = torch.cat(parts).to(host.device)
        held = min(500, len(pixels) // 10)
        unseen, own = pixels[:held], pixels[held:]
        rows = (torch.cat([own, own.flip(-1)]) if self.mirror else own).flatten(1) / 255
        mean = rows.mean(0)
        rows -= mean
        count = min(self.directions or _DIRECTIONS, len(own) - 1, rows.shape[1])
        with torch.random.fork_rng():
            torch.manual_seed(0)
            _, singular, right = torch.svd_lowrank(rows, q=min(count + 64, *rows.shape), niter=3)
        count = min(count, int((singular > 1e-4 * singular[0] + 1e-3).sum()))
        if count == 0:
            raise InputError(f"The images in {images.name} are all the same.", "Give a varied set of public images.")
        directions = right.T[:count].contiguous()
        basis = directions * (singular[:count, None] / (len(rows) - 1) ** 0.5)

        def error(sample: Tensor) -> float:
            centred = sample.flatten(1) / 255 - mean
            return round(float((centred - centred @ directions.T @ directions).square().mean().sqrt()), 4)

        figures = {
            "images": len(own),
            "size": size,
            "directions": count,
            "error on its own images": error(own[:500]),
            "error on unseen images": error(unseen),
        }
        scales = basis.abs().amax(1) / 127
        tensors = {
            "mean": mean.view(3, size, size),
            "codes": (basis / scales[:, None]).round().char(),
            "scales": scales,
        }
        fitted.write_fitted(self.name, tensors, out, licence=self.licence, **figures)
        return figures
