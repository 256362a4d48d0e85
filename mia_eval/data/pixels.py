"""The one image convention: float N×3×H×W in [0, 1]."""

from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F


def read_image(file: Path | IO[bytes], size: int, crop: float | None = None) -> Tensor:
    """Decode an image to 8-bit 3×size×size. With `crop`, keep a central square of that share of the shorter side."""
    with Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow clips 16-bit values when it converts them
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    image = image.convert("RGB")
    if crop is not None:
        side = max(1, round(min(image.size) * crop))
        left, top = (round((length - side) / 2) for length in image.size)
        image = image.crop((left, top, left + side, top + side))
    return torch.from_numpy(np.array(image.resize((size, size), Image.Resampling.BILINEAR))).permute(2, 0, 1)


def write_image(image: Tensor, path: Path) -> None:
    Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy()).save(path, format="PNG")


def to_bytes(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return images.detach().nan_to_num(0.0).clamp(0, 1).mul(255).round().to(torch.uint8)


def to_float(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def resize(images: Tensor, size: int) -> Tensor:
    """Resize differentiably, with antialiasing where the image shrinks."""
    if images.shape[-2:] == (size, size):
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=max(images.shape[-2:]) > size)
