from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision import models

from mia_eval.sdk import Access, ClientView, TargetView, in_batches
from mia_eval.target import rewrites
from mia_eval.target.access import AccessError, Client, Target
from mia_eval.target.cuts import cut_at
from mia_eval.target.tuning import tune
from tests.helpers import random_images, small_network, with_statistics, wrapped


def behaviour(classifier, images):
    images = images.clone().requires_grad_()
    outputs = classifier(images)
    return outputs, torch.autograd.grad(outputs.square().sum(), images)[0]


def rewritten(classifier):
    """Without the engine's own check, which would hide a wrong rewrite by discarding it."""
    classifier = deepcopy(classifier)
    for rewrite in (
        rewrites.fold_batchnorm,
        rewrites.pool_before_relu,
        rewrites.channels_last,
        rewrites.reshape_convolutions,
    ):
        classifier = rewrite(classifier)
    return classifier


@pytest.mark.parametrize("size", [33, 64])
@pytest.mark.parametrize(
    "tap", [None, "conv1", "bn1", "relu", "maxpool", "layer2", "layer2.0.conv1", "layer4.1.conv2", "fc"]
)
def test_the_rewrites_are_exact_at_any_tap(tap, size):
    torch.manual_seed(0)
    original = wrapped(with_statistics(models.resnet18(num_classes=5), size).double(), size).at(tap)
    original = type(original)(original.network, original.preprocessing, tap, dtype=torch.float64)
    images = random_images(2, size).double()
    torch.testing.assert_close(
        behaviour(rewritten(original), images), behaviour(original, images), rtol=1e-4, atol=1e-5
    )


def test_tuning_rewrites_a_copy_and_keeps_the_head_in_float32():
    torch.manual_seed(0)
    original = wrapped(models.resnet18(num_classes=5)).at("fc")
    before = deepcopy(original.network.state_dict())
    tuned = tune(original, random_images(4, 64), bfloat16=True, tap_is_head=True)
    kinds = {type(module).__name__ for module in tuned.exact.network.modules()}
    assert {"Dense", "_Packed", "_Unshuffled"} <= kinds and "BatchNorm2d" not in kinds
    assert (tuned.precision, tuned.fast.network.fc.inner.weight.dtype) == ("bfloat16", torch.float32)
    torch.testing.assert_close(original.network.state_dict(), before, rtol=0, atol=0)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)

    def forward(self, images):
        features = self.conv(images)
        return self.head((self.norm(features).relu() + features).mean((2, 3)))


def test_batchnorm_stays_where_the_convolution_has_another_user():
    assert isinstance(rewritten(wrapped(with_statistics(Forked()))).network.norm, nn.BatchNorm2d)


class Delicate(Forked):
    def forward(self, images):
        return super().forward((images + 300) - 300)


def test_bfloat16_is_dropped_where_it_changes_the_answer():
    assert (
        tune(wrapped(with_statistics(Delicate())).at("head"), random_images(4, 64), bfloat16=True).precision
        == "float32"
    )


def test_a_view_gives_what_was_declared_and_counts_it():
    network, images = small_network(), random_images(5, 32)
    view = TargetView(Target.prepare(wrapped(network, 32), images, bfloat16=True), {Access.SCORES})
    scores = view.scores(images.requires_grad_())
    torch.testing.assert_close(scores, network(2 * images - 1).log_softmax(1))
    assert (scores.requires_grad, view.queries) == (False, 5)
    for forbidden in (view.logits, view.features_and_logits, view.labels, lambda _: view.model()):
        with pytest.raises(AccessError):
            forbidden(images)


def test_client_and_server_together_are_the_model():
    network, images = small_network(), random_images(3, 32)
    cut = cut_at(wrapped(network, 32), "4", images)
    view = ClientView(Client.prepare(cut, images, bfloat16=False), {Access.CLIENT_QUERIES, Access.SERVER})
    torch.testing.assert_close(view.server(view.query(images)), network(2 * images - 1).log_softmax(1))
    with pytest.raises(AccessError):
        view.features(images)


def test_a_batch_that_does_not_fit_is_halved():
    def work(part):
        if part.stop - part.start > 3:
            raise torch.OutOfMemoryError
        return list(range(20))[part]

    assert [item for part in in_batches(work, 20, 16) for item in part] == list(range(20))
