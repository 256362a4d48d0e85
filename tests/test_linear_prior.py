from pathlib import Path

import pytest
import torch

import mia_eval
import mia_eval_builtin
from mia_eval import InputError
from mia_eval.sdk import ImageSet, load_photos
from tests.helpers import random_images, save_images


def residual(prior, images):
    centred = images.flatten(1) - prior.product.bias
    directions = torch.linalg.qr(prior.product.weight)[0]
    return (centred - centred @ directions @ directions.T).square().mean().sqrt()


def test_fitting_recovers_a_planted_gaussian(tmp_path, cli):
    basis = (random_images(3, 8) - 0.5).flatten(1) * torch.tensor([[0.16], [0.08], [0.04]])
    weights = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
    folder, out = save_images(tmp_path / "public", (0.5 + weights @ basis).view(-1, 3, 8, 8)), tmp_path / "prior"
    arguments = (
        "prior",
        "fit",
        folder,
        "--kind",
        "linear",
        "--out",
        out,
        "--size",
        8,
        "--set",
        "directions=3",
        "--set",
        "mirror=false",
    )
    assert cli(*arguments).status == 0
    prior = mia_eval.load_prior("linear", weights=out)
    expected = basis.T @ basis
    assert (prior.product.weight @ prior.product.weight.T - expected).norm() < 0.15 * expected.norm()
    assert (prior.decode(torch.zeros(1, 3)) - 0.5).abs().max() < 0.02
    assert "already exists" in cli(*arguments).err


def test_another_file_is_refused(tmp_path):
    (tmp_path / "prior").write_text("hello")
    with pytest.raises(InputError, match="not a whole linear prior"):
        mia_eval.load_prior("linear", weights=tmp_path / "prior")


def test_the_bundled_prior_is_small():
    assert (Path(mia_eval_builtin.__file__).parent / "priors" / "faces.safetensors").stat().st_size < 15e6


def test_the_bundled_prior_fits_its_own_images_little_better_than_other_peoples(lfw):
    prior = mia_eval.load_prior("linear")
    own, unseen = (
        residual(prior, load_photos(ImageSet.open(path, labelled=False).photos[::step], 64) / 255)
        for path, step in ((lfw.public, 20), (lfw.train, 4))
    )
    assert 0.88 * unseen < own < 0.03
