import platform
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import models

import mia_eval
from mia_eval.networks.catalogue import build
from mia_eval.sdk import Access, ClientView, TargetView, in_batches
from mia_eval.support.precision import true_float32
from mia_eval.target.access import AccessError, Client, Target
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.cuts import cut_at
from mia_eval.target.packing import pack_weights
from mia_eval.target.tuning import REWRITES, rewrite_all, tune
from tests.helpers import REFERENCE, random_images, small_network, with_statistics, wrapped


def behaviour(classifier, images):
    images = images.clone().requires_grad_()
    outputs = classifier(images)
    return outputs, torch.autograd.grad(outputs.square().sum(), images)[0]


def rewritten(classifier):
    """Without the engine's own check, which would hide a wrong rewrite by discarding it."""
    classifier = deepcopy(classifier)
    for rewrite in REWRITES[:-1]:  # oneDNN has no float64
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


@pytest.mark.parametrize(
    ("arch", "gone"),
    [
        ("densenet121", {"BatchNorm2d", "Conv2d"}),
        ("timm/test_efficientnet", {"BatchNormAct2d", "BatchNorm2d", "_Affine", "Conv2d"}),
        ("timm/test_vit", {"Linear", "Conv2d"}),
    ],
)
def test_other_families_take_every_rewrite_and_compute_the_same(arch, gone):
    torch.manual_seed(0)
    original, images = wrapped(with_statistics(build(arch, 5, 32), 32), 32), random_images(2, 32)
    changed = rewrite_all(deepcopy(original))
    assert not gone & {type(module).__name__ for module in changed.network.modules()}
    for ours, theirs in zip(behaviour(changed, images), behaviour(original, images), strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def pairs(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


@given(st.sampled_from([(3, 1), (8, 1), (8, 2), (8, 8)]), pairs(7), pairs(4) | st.just((2, 2)), pairs(4), pairs(9))
def test_a_packed_convolution_has_torchs_values_and_gradients(channels, kernel, stride, padding, size):
    torch.manual_seed(0)
    padding = tuple(min(pad, width) - 1 for pad, width in zip(padding, kernel, strict=True))
    network = nn.Sequential(nn.Conv2d(channels[0], 16, kernel, stride, padding, groups=channels[1]))
    packed = pack_weights(Classifier(deepcopy(network), Preprocessing(8, (0,) * 3, (1,) * 3))).network
    maps = torch.randn(2, channels[0], size[0] + 6, size[1] + 6)
    torch.testing.assert_close(behaviour(packed, maps), behaviour(network, maps), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "stylegan2"])
def test_a_prior_that_has_been_used_can_still_be_tuned(name):
    options = {"directions": 20} if name == "linear" else {"weights": REFERENCE / "stylegan2-32.pkl"}
    prior = mia_eval.load_prior(name, **options)
    for layer in getattr(prior, "layers", []):
        layer.clamp = 256
    latents = prior.latents(torch.ones(1, prior.noise_size))
    before, tensors = prior.decode(latents), [one.requires_grad_() for one in (*prior.parameters(), *prior.buffers())]
    prior.decode(latents).mean().backward()
    torch.optim.Adam(tensors, 1e-3, fused=True).step()
    during = prior.decode(latents).detach()
    for one in tensors:
        one.requires_grad_(False)
    torch.testing.assert_close(prior.decode(latents), during, rtol=1e-4, atol=1e-4)
    assert during.mean() < before.mean() - 1e-3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The limits are glibc's.")
def test_freed_memory_is_held_during_the_work_and_given_back_after_it():
    program = """
from mia_eval.support.heap import holding_memory
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096 >> 20
with holding_memory():
    with holding_memory():
        pass
    blocks = [bytearray(20 << 20) for _ in range(10)]
    del blocks
    print(resident())
bytearray(1 << 20)
print(resident())
"""
    during, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert during > 200 and after < 100


def test_tuning_rewrites_a_copy_and_keeps_the_head_in_float32():
    torch.manual_seed(0)
    original = wrapped(models.resnet18(num_classes=5)).at("fc")
    before = deepcopy(original.network.state_dict())
    tuned = tune(original, random_images(4, 64), bfloat16=True, tap_is_head=True)
    kinds = {type(module).__name__ for module in tuned.exact.network.modules()}
    assert {"_Dense", "FrozenLinear", "_Convolution"} <= kinds and "BatchNorm2d" not in kinds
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
    assert not isinstance(rewritten(wrapped(with_statistics(Forked()))).network.norm, nn.Identity)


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


@pytest.mark.parametrize("asked", ["nothing", "high", "medium", "by the newer switches"])
def test_float32_is_true_whatever_the_caller_asked_and_their_choice_is_restored(asked):
    backends = torch.backends
    switches = [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul]
    with true_float32():  # it undoes this test's own choices
        backends.cudnn.allow_tf32 = True
        if asked in ("high", "medium"):
            torch.set_float32_matmul_precision(asked)
        elif asked != "nothing":
            backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision = "ieee", "tf32"
        before = [switch.fp32_precision for switch in switches]
        with true_float32():
            assert {switch.fp32_precision for switch in switches} == {"ieee"}
            assert (backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
        assert [switch.fp32_precision for switch in switches] == before
        if asked in ("high", "medium"):
            assert (backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, asked)
