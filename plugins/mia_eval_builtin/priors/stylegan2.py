from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from mia_eval.sdk import (
    Host,
    ImageSet,
    InputError,
    Prior,
    PriorPlugin,
    Unavailable,
    Weights,
)
from mia_eval_builtin.priors import fitted
from mia_eval_builtin.priors.stylegan2_files import read_generator
from mia_eval_builtin.priors.stylegan2_network import StyleGAN2Prior
from mia_eval_builtin.priors.stylegan2_training import train

_PUBLISHED = {
    "ffhq": 1024,
    "metfaces": 1024,
    "afhqcat": 512,
    "afhqdog": 512,
    "afhqwild": 512,
    "brecahad": 512,
    "cifar10": 32,
}
_NVIDIA = "NVIDIA Source Code License (non-commercial use only)"
_FACE_CROP = 800 / 1024


class StyleGAN2(PriorPlugin):
    """StyleGAN2 (Karras et al. 2020), from NVIDIA's .pkl, a rosinality checkpoint or `prior fit`.

    The source code inside a .pkl is never run. NVIDIA's published weights download by name, and are for
    non-commercial use only.
    """

    name = "stylegan2"

    weights: str = Field("ffhq", description=f"A file, or one of: {', '.join(_PUBLISHED)}.")
    url: str = Field(
        "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained",
        pattern="^https?://",
        description="Where named weights download from.",
    )
    crop: float | None = Field(None, ge=0.25, le=1, description="Central share kept: 0.78 at 1024 pixels, else 1.")
    label: NonNegativeInt | None = Field(None, description="The class that a conditional generator draws.")
    largest_on_cpu: PositiveInt | None = Field(None, description="On a CPU, step aside if it has more pixels a side.")
    steps: PositiveInt = Field(70_000, description="When fitting, the training steps.")
    batch: int = Field(64, ge=2, description="When fitting, the images in each step.")
    channels: int = Field(512, ge=16, description="When fitting, the widest layers' channels, and the length of w.")
    depth: PositiveInt = Field(8, description="When fitting, the mapping network's layers.")
    mirror: bool = Field(True, description="When fitting, count each image's mirror image too.")
    licence: str = Field(fitted.LICENCE, description="When fitting, what reports will say.")

    def load(self, host: Host) -> Prior:
        if self.weights in _PUBLISHED:
            self._check_size(_PUBLISHED[self.weights], host)
            url = f"{self.url.rstrip('/')}/{self.weights}.pkl"
            path = host.download(url, licence=_NVIDIA)
            weights = Weights.of(path, _NVIDIA, url)
        else:
            path = self.file(f"a StyleGAN2 generator, or one of the names {', '.join(_PUBLISHED)}")
            weights = Weights.of(path, f"that of the file; NVIDIA's weights are under the {_NVIDIA}")
        parameters = read_generator(path)
        weights = replace(weights, licence=parameters.licence or weights.licence)
        embedding = parameters.tensors.get("mapping.embed.weight")
        classes = 0 if embedding is None else embedding.shape[-1]
        if self.label not in (range(classes) if classes else [None]):
            cure = f"Set the option `label` to one from 0 to {classes - 1}." if classes else "Leave `label` out."
            raise InputError(f"{path} is a generator with {classes or 'no'} classes.", cure)
        try:
            self._check_size(parameters.resolution, host)
            prior = StyleGAN2Prior(parameters, weights, label=self.label)
            prior.decode(prior.latents(torch.ones(1, prior.noise_size)))  # shapes that do not fit show here
        except (LookupError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{path} is not a whole StyleGAN2 generator: {error!r:.120}.", "Give another file."
            ) from None
        prior.crop = self.crop or (_FACE_CROP if parameters.resolution == 1024 else 1.0)
        return prior

    def fitted_size(self, side: int) -> int:
        return fitted.network_size(side)

    def fit(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        pixels = fitted.training_pixels(images, size, "StyleGAN2")
        options = self.model_dump(include={"steps", "batch", "channels", "depth", "mirror"})
        with torch.enable_grad():
            tensors = train(pixels, host, **{key: value for key, value in options.items() if key != "name"})
        fitted.write_fitted(self.name, tensors, out, licence=self.licence)
        return {"images": len(pixels), "size": size, "images shown": self.steps * self.batch}

    def _check_size(self, resolution: int, host: Host) -> None:
        if host.device.type == "cpu" and host.purpose != "fetch" and resolution > (self.largest_on_cpu or resolution):
            raise Unavailable(
                f"A {resolution}-pixel StyleGAN2 would take hours on a CPU.",
                "Use a GPU, or set the option `largest_on_cpu` to null.",
            )
