import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from mia_eval.sdk import (
    Host,
    ImageSet,
    InputError,
    Prior,
    PriorPlugin,
    Unavailable,
    Weights,
    existing_file,
    read_weights,
    resize,
)
from mia_eval_builtin.priors import fitted
from mia_eval_builtin.priors.gan_critics import Critic
from mia_eval_builtin.priors.gan_generators import Plain

_PUBLISHED = "stabilityai/sd-vae-ft-ema"
_FILES = ("config.json", "diffusion_pytorch_model.safetensors")


class SmallVAE(Prior):
    step_size = 0.05

    def __init__(self, size: int, width: int, latents: int) -> None:
        super().__init__()
        self.noise_size = latents
        self.encoder, self.decoder = Critic(size, width, 2 * latents), Plain(size, width, latents)

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images)[:, : self.noise_size]


class DiffusionVAE(Prior):
    """Latents are the flattened map, scaled to a deviation of about 1. `black` is what the network takes for it."""

    step_size = 0.05

    def __init__(self, network: Any, size: int, black: float) -> None:
        super().__init__()
        side = size >> len(network.config.block_out_channels) - 1
        self.network, self.size, self.black, self.scale = network, size, black, network.config.scaling_factor
        self.shape = (network.config.latent_channels, side, side)
        self.noise_size = torch.Size(self.shape).numel()
        for module in network.modules():  # forward mode cannot take the strided tensors that attention hands on
            if isinstance(module, nn.GroupNorm):
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())

    def decode(self, latents: Tensor) -> Tensor:
        return (self.network.decode(latents.unflatten(1, self.shape) / self.scale).sample - self.black) / (
            1 - self.black
        )

    def encode(self, images: Tensor) -> Tensor:
        inputs = self.black + (1 - self.black) * resize(images, self.size)
        return self.network.encode(inputs).latent_dist.mean.flatten(1) * self.scale


class VAE(PriorPlugin):
    """A variational autoencoder: Stable Diffusion's, or a small one fitted to public images.

    Its encoder finds any image's latent at once, which suits the training-time alignment score. Stable Diffusion's
    knows textures and no subjects, so it makes a weak prior for an attack. It needs the extra `vae`.
    """

    name = "vae"
    trial = {"size": 8}

    weights: str = Field(
        _PUBLISHED, description="That name, a diffusers folder, a file from `prior fit`, or `public` to fit one."
    )
    size: int = Field(64, ge=8, le=1024, multiple_of=8, description="The side of Stable Diffusion's images.")
    black: float = Field(-1.0, ge=-1, le=0, description="Its input for black. The alignment paper's code gives 0.")
    steps: PositiveInt = Field(10_000, description="When fitting, the training steps.")
    batch: int = Field(64, ge=2, description="When fitting, the images in each step.")
    channels: PositiveInt = Field(32, description="When fitting, the narrowest layer's channels.")
    latents: PositiveInt = Field(256, description="When fitting, the length of a latent.")
    error: PositiveFloat = Field(0.1, description="When fitting, the deviation of a pixel's error. Less keeps more.")
    mirror: bool = Field(True, description="When fitting, count each image's mirror image too.")
    licence: str = Field(fitted.LICENCE, description="When fitting, what reports will say.")

    def load(self, host: Host) -> Prior:
        if self.weights == _PUBLISHED or Path(self.weights).expanduser().is_dir():
            return self._from_diffusers(host)
        path = self.file(f"a VAE from prior fit, a diffusers folder, or {_PUBLISHED}")
        tensors, licence = fitted.read_fitted(self.name, path)
        try:
            decoder = Plain.fitting(fitted.under("decoder.", tensors))
            prior = SmallVAE(2 * decoder.maps[-1][-1], decoder.maps[-1][0], decoder.noise)
            prior.load_state_dict(tensors)
        except LookupError, ValueError, RuntimeError:
            raise fitted.not_whole(self.name, path) from None
        prior.weights = Weights.of(path, licence)
        return prior

    def _from_diffusers(self, host: Host) -> Prior:
        if not find_spec("diffusers"):
            raise Unavailable("Stable Diffusion's VAE needs diffusers.", 'In a clone, run: pip install ".[vae]"')
        from diffusers import AutoencoderKL
        from diffusers.models.attention_processor import AttnProcessor

        licence = "MIT" if self.weights == _PUBLISHED else "that of the folder"
        settings, path = (
            host.download_from_hub(_PUBLISHED, licence=licence, name=name)
            if self.weights == _PUBLISHED
            else existing_file(Path(self.weights, name), "a diffusers AutoencoderKL's folder")
            for name in _FILES
        )
        tensors = read_weights(path, "a VAE's weights")
        try:
            with torch.device("meta"):
                network: Any = AutoencoderKL.from_config(json.loads(settings.read_bytes()))
            network._fix_state_dict_keys_on_load(tensors)  # the published file has attention's older names
            network.load_state_dict(tensors, assign=True)
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{self.weights} is not a whole AutoencoderKL: {error!r:.120}.", "Give another.") from None
        network.set_attn_processor(AttnProcessor())  # the fused kernel has no forward mode
        prior = DiffusionVAE(network.float(), self.size, self.black)
        prior.weights = Weights.of(path, licence, self.weights)
        return prior

    def fitted_size(self, side: int) -> int:
        return fitted.network_size(side)

    def fit(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        pixels = fitted.training_pixels(images, size, "VAE")
        prior = SmallVAE(size, self.channels, self.latents).to(host.device)
        optimiser = torch.optim.Adam(prior.parameters(), betas=(0.9, 0.99))
        for done in host.resume.steps("Training the VAE", self.steps, {"prior": prior, "optimiser": optimiser}):
            real = fitted.drawn_from(pixels, self.batch, self.mirror, host.device)
            with torch.enable_grad(), host.autocast():
                mean, log_deviation = prior.encoder(real).chunk(2, dim=1)
                log_deviation = log_deviation.clamp(max=2)
                drawn = prior.decode(mean + log_deviation.exp() * torch.randn(mean.shape).to(mean))
                divergence = (mean.square() + (2 * log_deviation).exp() - 1).sum() / 2 - log_deviation.sum()
                loss = (((drawn - real) / self.error).square().sum() / 2 + divergence) / real.numel()
            optimiser.param_groups[0]["lr"] = 1e-3 * min(0.1 + 20 * done, 1, 2 * (1 - done))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        fitted.write_fitted(self.name, prior.state_dict(), out, licence=self.licence)
        return {"images": len(pixels), "size": size, "images shown": self.steps * self.batch}
