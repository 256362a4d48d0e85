"""The one image convention: float N×3×H×W in [0, 1]."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

Size = int | tuple[int, int]  # a side, or height and width

MOST_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF", "AVIF")  # not EPS, for which Pillow starts a program


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


@contextmanager
def opened(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    Image.init()
    with (
        warnings.catch_warnings(action="ignore"),
        Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored,
    ):
        if stored.width * stored.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        yield stored


def read_image(file: Path | IO[bytes], size: Size | None, crop: float | None = None) -> Tensor:
    """Decode an image to 8-bit 3×H×W. With `crop`, keep a central square of that share of the shorter side."""
    with opened(file) as stored:
        if size:  # a JPEG from a camera decodes many times faster at a fraction of its size
            stored.draft(None, (max(512, round(2 * max(height_and_width(size)) / (crop or 1))),) * 2)
        image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":  # Pillow clips 16-bit values, and truncates floats, when it converts them
            values = np.nan_to_num(np.asarray(image))
            gain = 1 / 257 if image.mode[0] == "I" else 255 if values.max() <= 1 else 1
            image = Image.fromarray((values * np.float32(gain)).round().clip(0, 255).astype(np.uint8))
        image = image.convert("RGB")
    if crop is not None:
        side = max(1, round(min(image.size) * crop))
        left, top = (round((length - side) / 2) for length in image.size)
        image = image.crop((left, top, left + side, top + side))
    if size:
        image = image.resize(height_and_width(size)[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write_image(image: Tensor, path: Path) -> None:
    Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy()).save(path, format="PNG")


def to_bytes(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return images.detach().nan_to_num(0.0).clamp(0, 1).mul(255).round().to(torch.uint8)


def to_float(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize differentiably, with antialiasing where the image shrinks."""
    height, width = height_and_width(size)
    if images.shape[-2:] == (height, width):
        return images
    shrinks = images.shape[-2] > height or images.shape[-1] > width
    return F.interpolate(images, (height, width), mode="bilinear", antialias=shrinks)
