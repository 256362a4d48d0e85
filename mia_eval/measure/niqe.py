"""NIQE (Mittal, Soundararajan and Bovik 2013). It sees the result alone, so it measures naturalness, not leakage."""

import zipfile
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import io, ndimage, special
from torch import Tensor

from mia_eval.measure.intervals import Floats
from mia_eval.support.errors import InputError
from mia_eval.support.files import existing_file

PATCH = 96
SMALLEST = 2 * PATCH  # a covariance needs several patches
_WHAT = "NIQE's pristine model: a .mat or .npz file with a mean of 36 values and their covariance"
_SHAPES = np.arange(0.2, 10.001, 0.001)
_RATIOS = special.gamma(2 / _SHAPES) ** 2 / (special.gamma(1 / _SHAPES) * special.gamma(3 / _SHAPES))


@dataclass(frozen=True)
class Niqe:
    mean: Floats
    covariance: Floats

    @classmethod
    def read(cls, file: str) -> Niqe:
        path = existing_file(file, _WHAT)
        try:
            stored = np.load(path, allow_pickle=False) if zipfile.is_zipfile(path) else io.loadmat(path)
            arrays = {np.size(one): np.asarray(one, float) for one in stored.values() if isinstance(one, np.ndarray)}
            return cls(arrays[36].reshape(36), arrays[36 * 36].reshape(36, 36))
        except KeyError, ValueError, OSError, NotImplementedError, io.matlab.MatReadError:
            raise InputError(f"{path} is not {_WHAT}.", "Give that file, or leave reconstruction.niqe out.") from None

    def __call__(self, images: Tensor) -> Floats:
        scores = []
        for image in images:
            features = patch_features(image)
            gap = self.mean - features.mean(0)
            scores.append(np.sqrt(gap @ np.linalg.pinv((self.covariance + np.cov(features.T)) / 2) @ gap))
        return np.array(scores)


def patch_features(image: Tensor) -> Floats:
    """36 values for each 96-pixel patch: 18 at full resolution, and 18 at half."""
    luminance = (16 + np.tensordot([65.481, 128.553, 24.966], image.cpu().double().numpy(), 1)).round()
    down, across = (side // PATCH for side in luminance.shape)
    full = luminance[: down * PATCH, : across * PATCH]
    half = Image.fromarray(full.astype(np.float32)).resize(
        (across * PATCH // 2, down * PATCH // 2), Image.Resampling.BICUBIC
    )
    scales = []
    for plane, side in ((full, PATCH), (np.asarray(half, float), PATCH // 2)):
        mean, power = (ndimage.gaussian_filter(one, 7 / 6, mode="nearest", radius=3) for one in (plane, plane**2))
        normal = (plane - mean) / (np.sqrt(np.abs(power - mean**2)) + 1)
        patches = normal.reshape(down, side, across, side).swapaxes(1, 2).reshape(-1, side, side)
        scales.append([_described(patch) for patch in patches])
    return np.concatenate(scales, axis=1)


def _described(patch: Floats) -> list[float]:
    shape, left, right = fit_asymmetric(patch)
    features = [shape, (left + right) / 2]
    for shift in ((0, 1), (1, 0), (1, 1), (1, -1)):
        shape, left, right = fit_asymmetric(patch * np.roll(patch, shift, (0, 1)))
        features += [shape, (right - left) * special.gamma(2 / shape) / special.gamma(1 / shape), left, right]
    return features


def fit_asymmetric(values: Floats) -> tuple[float, float, float]:
    """The shape and the two scales of an asymmetric generalised Gaussian, by its moments."""
    left, right = (
        np.sqrt((side**2).sum() / max(1, len(side)) + 1e-12) for side in (values[values < 0], values[values > 0])
    )
    skew = left / right
    ratio = np.abs(values).mean() ** 2 / ((values**2).mean() + 1e-12) * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shape = float(_SHAPES[np.abs(_RATIOS - ratio).argmin()])
    unit = np.sqrt(special.gamma(1 / shape) / special.gamma(3 / shape))
    return shape, left * unit, right * unit
