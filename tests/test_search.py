from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

import mia_eval
from mia_eval.contracts.framing import FramedPrior, Framing
from mia_eval.sdk import InversionContext, Stage, Streams, TargetView, evolve, random_views
from mia_eval.search.descent import descend, image_gradient
from mia_eval.search.views import resample
from mia_eval.target.access import Target
from mia_eval.target.tuning import Tuned
from mia_eval.target.unmasking import Unmasked
from mia_eval_builtin import PAA, PPA, TAA
from mia_eval_builtin.attacks import losses
from tests.helpers import REFERENCE, random_images, small_network, wrapped

NETWORK = small_network().requires_grad_(False)


def loss(images, rows):
    return losses.cross_entropy(NETWORK(images), rows)


def gradient(smoother, images, batch=7):
    rows = torch.arange(len(images))
    return image_gradient(loss, images, rows, smoother, Streams.keyed(rows.tolist()), batch)[1]


def plain_gradient(images, transform=lambda images: images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(loss(transform(images), torch.arange(len(images))).sum(), images)[0]


def test_smoothers_with_no_randomness_give_the_plain_gradient():
    images, still = random_images(3, 32), {"scale": (1, 1), "ratio": (1, 1), "degrees": 0, "samples": 4}
    for smoother in (None, PAA(strength=0, samples=5), TAA(flip=0, **still)):
        torch.testing.assert_close(gradient(smoother, images), plain_gradient(images))
    torch.testing.assert_close(gradient(TAA(flip=1, **still), images), plain_gradient(images, TF.hflip))


@pytest.mark.parametrize("smoother", [PAA(samples=6), TAA(samples=6)])
def test_a_smoothed_gradient_does_not_depend_on_the_batch(smoother):
    images = random_images(4, 32)
    whole = gradient(smoother, images, batch=100)
    assert not torch.allclose(whole, plain_gradient(images), atol=1e-5)
    torch.testing.assert_close(gradient(smoother, images, batch=5), whole)
    torch.testing.assert_close(gradient(smoother, images[:2], batch=1), whole[:2])


def test_paa_scales_its_noise_to_each_image():
    images = random_images(2, 64) * torch.tensor([1.0, 0.1])[:, None, None, None]
    noise = PAA().neighbours(images, Streams.keyed("ab")) - images
    assert noise.flatten(1).std(1).tolist() == pytest.approx([0.05, 0.005], rel=0.03)


def test_views_are_torchvisions_crop_and_rotation():
    image = TF.gaussian_blur(random_images(1, 64), 13, 3.0)
    ours = resample(
        image, torch.tensor([[48, 40]]) / 64, torch.tensor([[4 + 24, 16 + 20]]) / 32 - 1, torch.tensor([0.2])
    )
    cropped = TF.resized_crop(image, 16, 4, 40, 48, [64, 64])
    theirs = TF.rotate(cropped - 0.5, float(np.degrees(0.2)), InterpolationMode.BILINEAR) + 0.5
    assert (ours - theirs).abs().mean() < 0.02 * (image - theirs).abs().mean()


def test_crops_keep_the_asked_share_of_the_area():
    line = (torch.arange(64) + 0.5) / 64
    ramps = torch.stack([line.expand(64, 64), line[:, None].expand(64, 64), torch.zeros(64, 64)]).expand(
        400, -1, -1, -1
    )
    views = random_views(ramps, Streams.keyed(range(400)), scale=(0.5, 0.8), ratio=(0.8, 1.25), flip=0.5)
    width, height = 2 * (views[:, 0, 0, 48] - views[:, 0, 0, 16]), 2 * (views[:, 1, 48, 0] - views[:, 1, 16, 0])
    area = width.abs() * height
    assert (area.min(), area.mean(), area.max()) == pytest.approx((0.5, 0.65, 0.8), abs=0.015)
    assert (width < 0).float().mean() == pytest.approx(0.5, abs=0.08)


def test_a_framing_moves_the_picture_and_can_be_undone():
    image = torch.zeros(1, 3, 64, 64)
    image[..., 16:48, 16:48] = 1
    framing = Framing(0.5, right=0.125, down=-0.25)
    expected = torch.zeros_like(image)
    expected[..., 8:24, 32:48] = 1
    assert (framing.apply(image) - expected).abs().max() < 0.25
    assert (framing.undo(expected) - image).abs().mean() < 0.02


def test_descent_finds_the_closed_form_of_a_ridge_regression():
    generator = torch.Generator().manual_seed(0)
    basis, goals, rendered = torch.randn(4, 12, generator=generator), torch.randn(5, 12, generator=generator), []

    def render(step):
        rendered.append(len(step["z"]))
        return (step["z"] @ basis).view(-1, 3, 2, 2)

    stage = Stage(
        name="test",
        start={"z": torch.zeros(5, 4)},
        render=render,
        loss=lambda images, rows: (images.flatten(1) - goals[rows]).square().sum(1),
        penalty=lambda step, _: 3 * step["z"].square().sum(1),
        smoother=PAA(strength=0, samples=3),
        steps=300,
        optimiser=partial(torch.optim.Adam, lr=0.05),
        decay=True,
    )
    descent = descend(stage, Streams.keyed(range(5)), render_batch=2, loss_batch=4)
    expected = torch.linalg.solve(basis @ basis.T + 3 * torch.eye(4), basis @ goals.T).T
    torch.testing.assert_close(descent.variables["z"], expected, atol=1e-3, rtol=0)
    assert sum(rendered) == 5 * 300, "one generator pass a row and step, however many views"
    assert not descent.path["z"][:, 0].any() and torch.equal(descent.path["z"][:, -1], descent.variables["z"])


def test_evolution_keeps_the_best_of_all_rounds():
    class Counter:
        told = 0

        def ask(self):
            return torch.tensor([[[0.0], [1.0]]] * 2) + 2 * self.told

        def tell(self, candidates, fitness):
            self.told += 1

    goals = torch.tensor([3.0, 6.0])
    result = evolve(Counter(), lambda x, rows: -(x[:, 0] - goals[rows]).abs(), name="test", rounds=5, batch=3)
    assert result.best[:, 0].tolist() == [3, 6]


def test_poincare_matches_the_reference_and_is_guarded():
    reference = {name: torch.tensor(value) for name, value in np.load(REFERENCE / "poincare.npz").items()}
    ours = losses.poincare(reference["logits"], reference["target"])
    torch.testing.assert_close(ours, reference["loss"], rtol=1e-4, atol=0)
    singular = torch.tensor([[0.0, 0, 0], [5, 0, 0], [0, 5, 0]], requires_grad=True)
    values = losses.poincare(singular, torch.zeros(3, dtype=torch.long))
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), singular)[0].isfinite().all()


def test_the_other_losses_follow_their_formulas():
    logits, labels = torch.tensor([[3.0, 1, 2], [0, 4, 1]]), torch.tensor([0, 2])
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(losses.cross_entropy(logits, labels), expected)
    assert losses.max_margin(logits, labels).tolist() == [-1, 3]
    features = torch.tensor([[1.0, 3], [2, 2]])
    assert losses.logit_maximisation(logits, labels, features, torch.ones(2)).tolist() == [2 - 3, 1 - 1]


def test_a_row_that_finishes_stays_put_and_costs_nothing():
    seen = []

    def loss(images, rows):
        seen.extend(rows.tolist())
        return images.flatten(1).square().sum(1)

    def run(finished):
        stage = Stage(
            name="",
            start={"pixels": torch.tensor([1.0, 50.0]).view(2, 1, 1, 1)},
            render=lambda step: step["pixels"],
            loss=loss,
            steps=12,
            optimiser=lambda variables: torch.optim.Adam(variables, 0.1),
            finished=finished,
            review=4,
        )
        return descend(stage, Streams.keyed(range(2)), render_batch=2, loss_batch=2)

    stopped = run(lambda losses: losses[:, -1] < 0.6)
    assert (seen.count(0), seen.count(1)) == (4, 12) and stopped.steps.tolist() == [4, 12]
    whole = run(None)
    assert stopped.variables["pixels"][1] == whole.variables["pixels"][1]
    assert stopped.variables["pixels"][0].item() == pytest.approx(0.6, abs=0.02) and stopped.live.tolist() == [1, 1]
    assert (stopped.losses[0, 4:] == whole.losses[0, :4].mean()).all()


def test_a_step_never_waits_for_its_device(monkeypatch):
    """The meta device holds no values, so reading one fails. A blocking copy to it stands for a wait on a GPU."""
    meta, waits = torch.device("meta"), []
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no such device

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result, options = function(*arguments, **(options or {})), options or {}
            copies = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            copies |= function is torch.Tensor.to and arguments[0].is_cpu and not options.get("non_blocking")
            if copies and result.is_meta:
                waits.append(function)
            return result

    classifier, attack = wrapped(small_network().to(meta), 32), PPA(steps=2)
    target = Target(classifier, Unmasked(classifier), Tuned(classifier, classifier), classes=10, batch=3)
    prior = FramedPrior(mia_eval.load_prior("linear", directions=8).to(meta), 32, meta, Framing(0.9, 0.1))
    rng, labels = Streams.keyed(range(4), meta), torch.arange(4, device=meta)
    view = TargetView(target, attack.access)
    context = InversionContext(prior=prior, public=None, artefacts={}, rng=rng, target=view, classes=labels)
    stage = attack.stage(context, torch.zeros(4, 8, device=meta), attack.objective(context, labels))
    with Watch():
        descend(stage, rng, render_batch=4, loss_batch=3)
    assert (waits, view.queries) == ([], 16)
