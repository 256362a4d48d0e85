from copy import deepcopy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models

import mia_eval
from mia_eval import InputError
from mia_eval.networks.catalogue import entries
from mia_eval.networks.matching import candidates
from mia_eval.networks.opening import open_model
from mia_eval.profile.schema import ModelOptions
from mia_eval.sdk import Host
from tests import paper_networks
from tests.helpers import CPU, STATED, network_of, random_images, with_statistics
from tools.catalogue import row

TORCHVISION = [
    *("resnet34", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_small", "mnasnet0_5"),
    *("efficientnet_b0", "squeezenet1_1", "shufflenet_v2_x0_5", "regnet_y_400mf", "convnext_tiny", "swin_t"),
    *("googlenet", "inception_v3"),
]
TIMM = {
    "resnest50d": {},
    "resnet18d": {"in_chans": 1},
    "tf_efficientnet_lite0": {},
    "convnext_atto": {},
    "mobilenetv3_small_050": {},
    "vit_tiny_patch16_224": {"img_size": 96},
    "vit_small_patch32_224": {"img_size": 96, "global_pool": "avg"},
    "deit_tiny_distilled_patch16_224": {"img_size": 96},
}


def same(found, original, images):
    """Those of the candidates that compute what the original does."""
    with torch.no_grad():
        expected = original.eval()(images)
        return [one for one in found if (one.network.eval()(images) - expected).norm() <= 1e-5 * expected.norm()]


def opened(path, **options):
    return open_model(path, ModelOptions(**options), Host(CPU)).candidates


@pytest.mark.parametrize("arch", TORCHVISION)
def test_torchvision_is_inferred_from_the_weights(arch):
    options = {"init_weights": False} if arch in ("googlenet", "inception_v3") else {}
    original = models.get_model(arch, num_classes=7, **options)
    first = candidates(dict(sorted(original.state_dict().items())), "test", ModelOptions())[0]
    assert first.arch == arch and same([first], original, random_images(1, 96))


@pytest.mark.parametrize("arch", TIMM)
def test_timm_is_inferred_from_the_weights(arch):
    original = timm.create_model(arch, num_classes=7, **TIMM[arch])
    images = random_images(1, 96)[:, : TIMM[arch].get("in_chans", 3)]
    assert arch in [
        one.arch for one in same(candidates(original.state_dict(), "test", ModelOptions()), original, images)
    ]


def test_the_index_agrees_with_the_installed_libraries():
    for entry in entries()[5::90]:
        if entry.archs[0].removeprefix("timm/") in [*timm.list_models(), *models.list_models()]:
            assert row(entry.archs[0]) == (entry.signature, str(entry.size), " ".join(entry.parts))


@pytest.mark.parametrize(
    ("arch", "size", "make", "save"),
    [
        ("vgg16_64", 64, lambda: paper_networks.VGG16(False), lambda w: {"state_dict": prefixed("module.", w)}),
        ("vgg16_64", 64, lambda: paper_networks.VGG16(True), lambda w: {"state_dict": prefixed("module.", w)}),
        ("facenet64", 64, lambda: paper_networks.IR((3, 4, 14, 3), 64), lambda w: prefixed("model.", w)),
        ("ir152", 64, lambda: paper_networks.IR((3, 8, 36, 3), 64), lambda w: {"state_dict": w, "config": {"n": 7}}),
        (
            "facenet112",
            112,
            lambda: paper_networks.IR((3, 4, 14, 3), 112),
            lambda w: {"model_state_dict": prefixed("model._orig_mod.module.", w), "epoch": 9},
        ),
    ],
)
def test_the_papers_networks(tmp_path, arch, size, make, save):
    original = with_statistics(make(), size)
    torch.save(save(original.state_dict()), tmp_path / "model.tar")
    assert [one.arch for one in same(opened(tmp_path / "model.tar"), original, random_images(2, size))] == [arch]
    info = mia_eval.inspect(tmp_path / "model.tar")
    assert (info.size, info.mean, info.std, info.classes) == (size, (0, 0, 0), (1, 1, 1), 7)


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def test_iresnet_with_its_margin_head_wherever_that_is_kept(tmp_path):
    backbone, centres = with_statistics(paper_networks.IResNet(), 112), torch.randn(9, 32) * torch.rand(9, 1)
    weights, images = backbone.state_dict(), random_images(2, 112)
    expected = paper_networks.cosines(backbone(images), centres)
    torch.save(weights, tmp_path / "backbone.pt")
    torch.save(centres, tmp_path / "matrix.pt")
    torch.save({"kernel": centres.T}, tmp_path / "kernel.pt")
    torch.save({"state_dict_backbone": weights, "state_dict_softmax_fc": {"weight": centres}}, tmp_path / "both.pt")
    save_file(prefixed("net.", weights) | {"arcface.weight": centres}, tmp_path / "wrapped.safetensors")
    for file, head in (
        ("backbone.pt", "matrix.pt"),
        ("backbone.pt", "kernel.pt"),
        ("both.pt", None),
        ("wrapped.safetensors", None),
    ):
        (found,) = opened(tmp_path / file, head_file=head and tmp_path / head)
        assert str(found) == "iresnet18, head cosine"
        torch.testing.assert_close(found.network.eval()(images) / 32, expected)
    assert mia_eval.inspect(tmp_path / "backbone.pt").outputs == "embeddings"
    assert mia_eval.inspect(backbone, set={"model.head_file": tmp_path / "matrix.pt", "model.size": 112}).classes == 9


def test_a_hidden_activation_is_found_by_accuracy_or_asked_for(orl, orl_model, tmp_path):
    network = network_of(orl_model)
    head, (hidden, last) = network.fc, (nn.Linear(512, 40), nn.Linear(40, 40))
    # The best class is pushed furthest below zero, so a ReLU or a GELU would lose it.
    hidden.load_state_dict({"weight": -head.weight, "bias": -head.bias})
    last.load_state_dict({"weight": -torch.eye(40), "bias": torch.zeros(40)})
    network.fc = nn.Sequential(hidden, nn.Dropout(), last)
    torch.save(network.state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"(?s)fits several networks.*model\.activation=relu"):
        mia_eval.inspect(path, set={"model.arch": "resnet18"})
    info = mia_eval.inspect(path, private=orl.test, set=STATED | {"model.arch": "resnet18", "model.channels": "rgb"})
    assert info.arch == "resnet18, activation none" and "resnet18, activation relu" in info.alternatives
    assert info.accuracy == mia_eval.inspect(orl_model, private=orl.test).accuracy
    assert mia_eval.inspect(path, set={"model.activation": "gelu"}).arch == "resnet18, activation gelu"


def test_accuracy_decides_between_architectures_with_the_same_tensors(orl, orl_model, tmp_path):
    blurred = timm.create_model("resnetblur18", num_classes=40)
    blurred.load_state_dict(network_of(orl_model).state_dict())
    plain = deepcopy(network_of(orl_model))
    images = mia_eval.sdk.load_photos(mia_eval.sdk.ImageSet.open(orl.train, labelled=True).photos[::3], 64) / 127.5 - 1
    torch.optim.swa_utils.update_bn([images], blurred)
    for network, arch, other in ((blurred, "resnetblur18", "resnet18"), (plain, "resnet18", "resnetblur18")):
        torch.save(network.state_dict(), tmp_path / "model.pt")
        info = mia_eval.inspect(tmp_path / "model.pt", private=orl.test, set=STATED)
        assert (info.arch, info.alternatives) == (arch, [other])


def test_inceptions_input_flag_is_never_guessed(tmp_path):
    original = models.inception_v3(num_classes=3, init_weights=False, aux_logits=False, transform_input=True)
    torch.save(with_statistics(original, 96).state_dict(), tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"inception_v3\+transform_input"):
        mia_eval.inspect(tmp_path / "model.pt", set={"model.size": 96})
    assert same(opened(tmp_path / "model.pt", arch="inception_v3+transform_input"), original, random_images(1, 96))
