import pytest
import torch

from mia_eval import InputError, alignment_score
from mia_eval.measure.alignment import TangentSpace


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
    projected = TangentSpace(decode, latents[0], 8).project(gradients)
    torch.testing.assert_close(projected, (gradients.double() @ left @ left.T).float(), atol=1e-3, rtol=0)


def test_a_random_direction_scores_the_chance_level_of_the_true_rank():
    basis = normal(30, 10, seed=1) @ normal(10, 400)
    space = TangentSpace(lambda z: z @ basis, torch.zeros(30), 8)
    assert space.rank == 10
    assert space.score(normal(2000, 400, seed=2)).square().mean() == pytest.approx(10 / 400, rel=0.03)
    assert space.score(basis[:1]) == pytest.approx(1, abs=1e-5)
    assert space.score(torch.zeros(1, 400)).isnan()


def test_gradients_of_another_shape_are_explained():
    with pytest.raises(InputError, match="one gradient a latent"):
        alignment_score(lambda z: z.repeat(1, 2), torch.zeros(2, 3), torch.zeros(2, 5))
