"""Random crops, flips and rotations, each sample with its own, in one resampling."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from mia_eval.search.streams import Streams

_CROP_TRIES = 10


def random_views(
    images: Tensor,
    rng: Streams,
    *,
    scale: tuple[float, float] = (1.0, 1.0),
    ratio: tuple[float, float] = (1.0, 1.0),
    flip: float = 0.0,
    degrees: float = 0.0,
) -> Tensor:
    """Crop as torchvision's RandomResizedCrop does, mirror with probability `flip`, and rotate. Corners turn grey."""
    draws = rng.uniform(4 + 2 * _CROP_TRIES)
    area = scale[0] + (scale[1] - scale[0]) * draws[:, 4::2]
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[:, 5::2]
    tries = torch.stack([area * aspect, area / aspect], dim=2).sqrt()
    first_that_fits = (tries <= 1).all(2).int().argmax(1)
    extent = tries[torch.arange(len(tries), device=tries.device), first_that_fits].clamp(max=1)
    centre = (1 - extent) * (2 * draws[:, :2] - 1)
    extent[:, 0] *= torch.where(draws[:, 2] < flip, -1, 1)
    angle = math.radians(degrees) * (2 * draws[:, 3] - 1) if degrees else None
    return resample(images, extent, centre, angle)


def random_erasure(images: Tensor, rng: Streams, largest: float) -> Tensor:
    """Hide a box of each image, of between a quarter of `largest` and all of it, as a share of the area."""
    draws = rng.uniform(4)
    area, aspect = largest * (0.25 + 0.75 * draws[:, 0]), 2 ** (2 * draws[:, 1] - 1)
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)[..., None]
    line = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    past = line - draws[:, 2:, None] * (1 - extent)
    across, down = ((past >= 0) & (past < extent)).unbind(1)
    return images.masked_fill(down[:, None, :, None] & across[:, None, None], 0.5)


def resample(images: Tensor, extent: Tensor, centre: Tensor, angle: Tensor | None = None) -> Tensor:
    """Show a box of each square image. `extent` and `centre` are (x, y), with the image spanning −1 to 1.

    A negative extent mirrors.
    """
    size = images.shape[-1]
    line = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    across, down = line[None, None, :], line[None, :, None]
    inside = None
    if angle is not None:
        cos, sin = angle.cos()[:, None, None], angle.sin()[:, None, None]
        across, down = cos * across - sin * down, sin * across + cos * down
        inside = ((1 - torch.maximum(across.abs(), down.abs())) * (size / 2) + 0.5).clamp_(0, 1)[:, None]
    axes = [
        torch.addcmul(centre[:, axis, None, None], extent[:, axis, None, None], at)
        for axis, at in enumerate((across, down))
    ]
    grid = torch.stack(torch.broadcast_tensors(*axes), dim=3)
    views = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views if inside is None else torch.addcmul((1 - inside) / 2, views, inside)
