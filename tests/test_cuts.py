"""Any module can end the client, and the server's half must then give the whole model's answer from what is sent."""

import pytest
import timm
import torch
from torchvision import models

import mia_eval
from mia_eval import InputError
from mia_eval.sdk import Access, ClientView
from mia_eval.target.access import Client
from mia_eval.target.cuts import cut_at, operations
from mia_eval.target.layers import run_layers
from mia_eval.target.tuning import Tuned
from tests.helpers import STATED, audit, network_of, random_images, small_network, with_statistics, wrapped

NETWORKS = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=5),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
    "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 8, 16, num_classes=5).apply(
        lambda one: getattr(one, "reset_parameters", int)()
    ),
    "excited": lambda: timm.create_model("test_efficientnet", num_classes=5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_what_is_sent_is_all_that_the_server_needs(name):
    torch.manual_seed(0)
    classifier, images = wrapped(with_statistics(NETWORKS[name]()), 32), random_images(3, 32, seed=1)
    expected, skipped = classifier(images).log_softmax(1), 0
    for layer in run_layers(classifier, images):
        cut = cut_at(classifier, layer.name, images)
        view = ClientView(Client(cut.classifier, Tuned(classifier, classifier), 8, cut.shapes), {Access.SERVER})
        assert cut.whole, layer.name
        torch.testing.assert_close(view.server(cut.classifier(images)), expected, msg=layer.name)
        skipped += bool(cut.classifier.skips)
    assert skipped >= 4


def test_a_cut_inside_a_block_sends_the_blocks_input_too():
    classifier, images = wrapped(models.resnet18(), 32), random_images(2, 32)
    assert cut_at(classifier, "layer1", images).shapes == ((64, 8, 8),)
    cut = cut_at(classifier, "layer2.0.conv1", images)
    view = ClientView(Client.prepare(cut, images, bfloat16=False), {Access.CLIENT_QUERIES})
    assert cut.shapes == ((128, 4, 4), (64, 8, 8))
    torch.testing.assert_close(view.unpack(view.query(images))[1], classifier.at("layer1")(images), atol=1e-4, rtol=0)


def test_what_no_module_shows_is_not_passed_off_as_read():
    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = small_network()

        def forward(self, images):
            around = images.mean((1, 2, 3))[:, None]
            return self.inner(images) + around

    assert not cut_at(wrapped(Hidden(), 32), "inner.3", random_images(2, 32)).whole


def test_the_clients_share_of_the_compute():
    classifier, image = wrapped(small_network(), 32), random_images(1, 32)
    first, second, head = 2 * 8 * 16 * 16 * 75, 2 * 16 * 4 * 4 * 72, 2 * 64 * 10
    assert (operations(classifier.at("3"), image), operations(classifier, image)) == (first, first + second + head)


@pytest.mark.parametrize("whole", [False, True])
def test_a_client_without_its_server(orl, orl_model, tmp_path, pixel_judge, whole):
    network, path = network_of(orl_model), tmp_path / "client.pt"
    overrides = {
        "judge": "pixels",
        "framing": "search" if whole else "fixed",
        "reconstruction.lpips": False,
        "reconstruction.images": 6,
    }
    overrides |= STATED | {"reconstruction.attacks": [{"name": "rmle", "steps": 50}]}
    if whole:
        torch.save(torch.nn.Sequential(*list(network.children())[:5]), path)
    else:
        torch.save(
            {name: one for name, one in network.state_dict().items() if name < "layer2" and name[0] != "f"}, path
        )
        with pytest.raises(InputError, match=r"model\.outputs=features"):
            mia_eval.inspect(path)
        overrides |= {"model.outputs": "features", "model.arch": "resnet18"}
    report = audit(path, tmp_path / "run", overrides, private=orl.test)
    (split,) = report.reconstruction.splits
    assert (report.inversion, split.deployed, split.shape, split.compute) == (None, True, [64, 16, 16], None)
    assert report.verdict.grade == "high" and split.attacks[0].ssim > report.reconstruction.floor.ssim + 0.2
