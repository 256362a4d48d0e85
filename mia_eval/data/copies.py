"""Finding the same picture twice, whatever its size or compression."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F

from mia_eval.data.sets import Photo, load_photos
from mia_eval.support.batches import in_batches

# Two photographs of faces never correlate as closely as two of plain objects, such as trousers, can.
_LOOSELY, _STRICTLY = 0.985, 0.998
_AXES, _NEAREST = 12, 16


def copies(photos: Sequence[Photo], originals: Sequence[Photo], *, loosely: bool) -> NDArray[np.bool_]:
    """Which of the photos copy one of the originals. A tree over the main axes spares comparing every pair."""
    least, known = _LOOSELY if loosely else _STRICTLY, _thumbnails(originals)
    axes = torch.linalg.eigh(known.T @ known).eigenvectors[:, -_AXES:]
    tree, found = KDTree(known @ axes), []
    for part in _thumbnails(photos).split(1024):
        nearest = tree.query(part @ axes, _NEAREST, distance_upper_bound=(2 - 2 * least) ** 0.5)[1]
        found.append(torch.einsum("nkd,nd->nk", known[nearest % len(known)], part).amax(1) > least)
    return torch.cat(found).numpy()


def _thumbnails(photos: Sequence[Photo]) -> Tensor:
    def shrink(part: slice) -> Tensor:
        small = load_photos(photos[part], 24).float().mean(1).flatten(1)
        return F.normalize(small - small.mean(1, keepdim=True))

    return torch.cat(list(in_batches(shrink, len(photos), 256)))
