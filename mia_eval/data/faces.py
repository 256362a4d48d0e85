"""Finding and aligning faces with MTCNN, for a judge that expects them tightly cropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mia_eval.data.pixels import resize, to_float
from mia_eval.support.tensors import read_weights

SIDE = 256  # the side at which photographs are searched and cut

# Where the eyes, the nose and the mouth's corners go, as x + iy, with the picture spanning −1 to 1.
_PLACES = np.array([-0.3 - 0.2j, 0.3 - 0.2j, 0.15j, -0.25 + 0.5j, 0.25 + 0.5j])
_TIGHT_SCALE, _TIGHT_SHIFT = 0.85, 0.25
_LEAST_CONFIDENCE = 0.9


@dataclass(frozen=True)
class FaceAligner:
    """`usual` is where a set's faces mostly are, for an image in which none is found. `aspect` is width over height."""

    usual: tuple[float, ...]
    aspect: float

    @classmethod
    def if_loose(cls, images: Tensor, aspects: Sequence[float]) -> FaceAligner | None:
        """An aligner for images like these, unless their faces already fill them, or they show none."""
        found = [place for pair in zip(images, aspects, strict=True) if (place := _place(*pair)) is not None]
        if 2 * len(found) < len(images):
            return None
        cuts = np.stack(found)
        scales = np.sqrt(np.abs(np.linalg.det(cuts[:, :, :2])))
        loose = (scales < _TIGHT_SCALE) | (np.abs(cuts[:, :, 2]).max(1) > _TIGHT_SHIFT)
        return (
            cls(tuple(np.median(cuts, 0).flatten().tolist()), float(np.median(aspects))) if loose.mean() > 0.5 else None
        )

    def align(self, images: Tensor, size: int, aspects: Sequence[float] | None = None) -> Tensor:
        """`images` are square, and were pressed into that shape from `aspects`."""
        images = resize(to_float(images), SIDE)
        places = (_place(*pair) for pair in zip(images, aspects or [self.aspect] * len(images), strict=True))
        cuts = np.stack([np.reshape(self.usual, (2, 3)) if place is None else place for place in places])
        grid = F.affine_grid(torch.from_numpy(cuts).to(images), [len(images), 3, size, size], align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@cache
def face_detector(smallest: int) -> Any:
    """MTCNN would read its own weights, but they are in a format that `torch.load` refuses."""
    from facenet_pytorch.models import mtcnn  # slow to import

    stages = {name: partial(getattr(mtcnn, name), pretrained=False) for name in ("PNet", "RNet", "ONet")}
    with torch.random.fork_rng(devices=[]), patch.multiple(mtcnn, **stages):  # type: ignore[call-overload]
        detector = mtcnn.MTCNN(min_face_size=smallest)
    for name, stage in detector.named_children():
        stage.load_state_dict(read_weights(Path(mtcnn.__file__).parents[1] / "data" / f"{name}.pt", "MTCNN's weights"))
    return detector.eval()


def _place(image: Tensor, aspect: float) -> Any:
    """The 2×3 map from an aligned face to the square image, or None. Of several faces, a large central one wins."""
    across, down = min(1, aspect), min(1, 1 / aspect)
    restored = resize(to_float(image.cpu())[None], (round(SIDE * down), round(SIDE * across)))[0]
    pixels = restored.clamp(0, 1).mul(255).permute(1, 2, 0)
    boxes, confidence, marks = face_detector(SIDE // 8).detect(pixels, landmarks=True)
    if boxes is None:
        return None
    points = (marks.astype(float) @ [1, 1j] - SIDE * (across + down * 1j) / 2) / (SIDE / 2)
    centred = _PLACES - _PLACES.mean()
    turns = points @ centred.conj() / np.vdot(centred, centred).real
    shifts = points.mean(1) - turns * _PLACES.mean()
    merit = np.where(confidence.astype(float) > _LEAST_CONFIDENCE, np.abs(turns) - np.abs(shifts) / 2, -np.inf)
    if not np.isfinite(merit.max()):
        return None
    turn, shift = turns[merit.argmax()], shifts[merit.argmax()]
    return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]]) / [[across], [down]]
