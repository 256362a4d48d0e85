import pytest
import torch

import mia_eval
from mia_eval import InputError, alignment_score
from mia_eval.measure.alignment import Tangents
from mia_eval.sdk import FramedPrior
from tests.helpers import CPU, audit


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_score_is_an_orthogonal_projection_even_when_ill_conditioned():
    basis = normal(200, 200, seed=1) @ normal(200, 3000) * torch.logspace(0, -2, 200)[:, None]
    latents, gradients = normal(3, 200, seed=2) / 10, normal(3, 3000, seed=3)

    def decode(z):
        return z.tanh() @ basis

    left = torch.linalg.svd(basis.double().T, full_matrices=False)[0]
    expected = (gradients.double() @ left).norm(dim=1) / gradients.norm(dim=1)
    torch.testing.assert_close(alignment_score(decode, latents, gradients), expected.float(), rtol=1e-4, atol=0)
    projected = Tangents(decode, 8).project(latents[:1].expand(3, -1), gradients)
    torch.testing.assert_close(projected, (gradients.double() @ left @ left.T).float(), atol=1e-3, rtol=0)


def test_a_random_direction_scores_the_chance_level_of_the_true_rank():
    basis = normal(30, 10, seed=1) @ normal(10, 400)
    space = Tangents(lambda z: z @ basis, 8, is_linear=True)
    scores = space.score(
        torch.zeros(2002, 30), torch.cat([normal(2000, 400, seed=2), 1e-30 * basis[:1], 0 * basis[:1]])
    )
    assert space.rank == 10 and scores[:2000].square().mean() == pytest.approx(10 / 400, rel=0.03)
    assert scores[2000] == pytest.approx(1, abs=1e-5) and scores[2001].isnan()


@pytest.mark.parametrize("matrix_free", [False, True])
def test_scores_at_several_latents_match_a_direct_svd(matrix_free):
    first, second = normal(120, 600, seed=1) / 11, normal(600, 2000, seed=2)

    def decode(z):
        return ((z * torch.logspace(0, -1, 120)) @ first + 0.3).tanh() @ second

    latents, gradients = normal(4, 120, seed=3), normal(4, 2000, seed=4)
    gradients[3] = 0
    found = Tangents(decode, 40, matrix_free=matrix_free).score(latents, gradients)
    assert found[3].isnan()
    for latent, gradient, score in zip(latents[:3], gradients, found, strict=False):
        left, sizes, _ = torch.linalg.svd(
            torch.func.jacfwd(decode)(latent[None])[0, :, 0].double(), full_matrices=False
        )
        expected = (gradient.double() @ left[:, sizes > 1e-6 * sizes[0]]).norm() / gradient.norm()
        assert score == pytest.approx(float(expected), rel=0.005)


def test_the_training_score_of_a_linear_model_has_a_closed_form(orl, tmp_path):
    prior = FramedPrior(mia_eval.load_prior("linear", directions=20), 32, CPU)
    inside = (prior.decode(torch.eye(20)[3:4]) - prior.decode(torch.zeros(1, 20))).flatten()
    head = torch.nn.Linear(3072, 40).requires_grad_(False)
    head.weight += inside - head.weight.mean(0)  # the sum of the logits looks along the prior, and each class does not
    overrides = {"inversion": None, "reconstruction": None, "model.size": 32, "model.mean": 0.5, "model.std": 0.5}
    overrides |= {"alignment": {"samples": 1, "images": 40, "prior": {"name": "linear", "directions": 20}}}
    report = audit(torch.nn.Sequential(torch.nn.Flatten(), head), tmp_path, overrides, private=orl.test)
    found = report.alignment.training
    assert found.score == pytest.approx(1, abs=1e-3) and found.class_score == pytest.approx(found.chance, rel=0.1)
    assert (found.k, found.images) == (20, 40) and "At 40 training images" in (tmp_path / "report.md").read_text()


def test_gradients_of_another_shape_are_explained():
    with pytest.raises(InputError, match="one gradient a latent"):
        alignment_score(lambda z: z.repeat(1, 2), torch.zeros(2, 3), torch.zeros(2, 5))
