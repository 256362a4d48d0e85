"""The papers' comparisons between a set of reconstructions and a set of real images, on their features."""

import numpy as np
from scipy.spatial.distance import cdist

from mia_eval.measure.intervals import Floats

NEIGHBOURS = 3


def nearest_distance(made: Floats, real: Floats) -> Floats:
    """The squared distance from each reconstruction to its nearest real image, as the papers' code has it."""
    return cdist(made, real, "sqeuclidean").min(1)


def frechet_distance(made: Floats, real: Floats) -> float:
    first, second = np.cov(made, rowvar=False), np.cov(real, rowvar=False)
    values, vectors = np.linalg.eigh(first)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    return float(np.square(made.mean(0) - real.mean(0)).sum() + first.trace() + second.trace() - 2 * shared)


def coverage_figures(made: Floats, real: Floats) -> dict[str, float]:
    """Precision, recall, density and coverage. Each set needs more than `NEIGHBOURS` members."""
    made_radii, real_radii = (np.sort(cdist(points, points), axis=1)[:, NEIGHBOURS] for points in (made, real))
    between = cdist(made, real)
    in_real_ball = between <= real_radii
    return {
        "precision": float(in_real_ball.any(1).mean()),
        "recall": float((between <= made_radii[:, None]).any(0).mean()),
        "density": float(in_real_ball.sum() / (NEIGHBOURS * len(made))),
        "coverage": float(in_real_ball.any(0).mean()),
    }
