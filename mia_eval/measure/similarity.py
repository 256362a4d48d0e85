"""How closely an image was rebuilt, one value an image, on the scale [0, 1]."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from skimage.metrics import structural_similarity
from torch import Tensor

from mia_eval.data.pixels import resize
from mia_eval.measure.intervals import Floats
from mia_eval.support.errors import InputError
from mia_eval.support.files import existing_file
from mia_eval.support.host import Host, Weights
from mia_eval.support.tensors import read_weights

_BACKBONE = "timm/vgg16.tv_in1k"
_LICENCE = "BSD-3-Clause; trained on ImageNet, whose own terms may apply"
_WHAT = "torchvision's VGG-16 weights"
_BEST_PSNR = 100.0  # an exact copy's is infinite, which JSON cannot hold


def mse(images: Tensor, truths: Tensor) -> Floats:
    return (images - truths).square().mean((1, 2, 3)).cpu().double().numpy()


def psnr(images: Tensor, truths: Tensor) -> Floats:
    return -10 * np.log10(np.maximum(mse(images, truths), 10 ** (-_BEST_PSNR / 10)))


def ssim(images: Tensor, truths: Tensor) -> Floats:
    """With Wang et al.'s 11×11 Gaussian window, on each colour channel."""
    size = max(11, images.shape[-1])
    pairs = zip(resize(images, size).cpu().numpy(), resize(truths, size).cpu().numpy(), strict=True)
    options = {"data_range": 1.0, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    return np.array([structural_similarity(image, truth, **options) for image, truth in pairs], dtype=np.float64)


def load_lpips(host: Host, weights: str | None = None) -> tuple[Callable[[Tensor, Tensor], Floats], Weights]:
    """LPIPS on VGG-16, from a local file or the hub."""
    path = existing_file(weights, _WHAT) if weights else host.download_from_hub(_BACKBONE, licence=_LICENCE)
    import lpips  # slow to import

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        network = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False).requires_grad_(False)
    own = read_weights(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth", "LPIPS's weights")  # torch.load refuses it
    for name, tensor in own.items():
        network.get_parameter(name).copy_(tensor)
    stored = read_weights(path, _WHAT)
    try:
        network.net.load_state_dict(
            {name: stored[f"features.{name.partition('.')[2]}"] for name in network.net.state_dict()}
        )
    except RuntimeError, LookupError, TypeError:
        raise InputError(
            f"{path} does not hold {_WHAT}.", "Give that file, or set reconstruction.lpips=true."
        ) from None
    network.to(host.device, memory_format=torch.channels_last)

    @torch.no_grad()
    def distance(images: Tensor, truths: Tensor) -> Floats:
        size = max(32, images.shape[-1])
        first, second = (
            resize(side.to(host.device), size).split(max(1, (1 << 17) // size**2)) for side in (images, truths)
        )
        values = [network(*pair, normalize=True).flatten() for pair in zip(first, second, strict=True)]
        return torch.cat(values).cpu().double().numpy()

    return distance, Weights.of(path, _LICENCE, weights or _BACKBONE)
