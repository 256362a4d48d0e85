import pytest
import torch
from torch.nn import functional as F

import mia_eval
from benchmarks.masks import Masked
from mia_eval import InputError
from mia_eval.networks.checkpoint import read_checkpoint
from mia_eval.sdk import Batch, Defense, Host
from mia_eval.training.loop import Examples, Recipe, fit
from mia_eval_builtin import NegativeSmoothing
from tests.helpers import CPU, network_of, random_images, wrapped

SMALL = {"arch": "shufflenet_v2_x0_5", "size": 32}


def test_a_trained_model_learns_and_describes_itself(orl_model):
    card = read_checkpoint(orl_model).card
    assert card.accuracy > 0.85
    assert (card.arch, card.size, card.class_names[:2]) == ("resnet18", 64, ["person01", "person02"])


def test_the_seed_and_the_defense_decide_the_weights(orl, tmp_path):
    def trained(name, **options):
        mia_eval.train(orl.test, tmp_path / name, set={"epochs": 3}, **SMALL, **options)
        return network_of(tmp_path / name).fc.weight

    first = trained("a")
    assert torch.equal(first, trained("b"))
    assert not torch.equal(first, trained("c", seed=1))
    assert not torch.equal(first, trained("d", defense="negative-smoothing"))
    assert mia_eval.inspect(tmp_path / "d").defense == "negative-smoothing"


def test_a_defense_can_own_the_step(orl, orl_model, tmp_path, register):
    class HeadOnly(Defense):
        name = "head-only"

        def training_step(self, training):
            optimiser = torch.optim.Adam(training.network.fc.parameters())

            def step(batch):
                loss = F.cross_entropy(training.forward(batch.images), batch.labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                return loss.detach()

            return step

    register(HeadOnly)
    mia_eval.train(orl.test, tmp_path / "model.pt", defense="head-only", set={"epochs": 2, "init": orl_model})
    start, end = network_of(orl_model), network_of(tmp_path / "model.pt")
    assert torch.equal(start.conv1.weight, end.conv1.weight) and not torch.equal(start.fc.weight, end.fc.weight)


@pytest.mark.parametrize(("done", "alpha"), [(0.49, 0), (0.7, -0.02), (0.75, -0.05)])
def test_negative_smoothing_mirrors_positive_smoothing_on_its_schedule(done, alpha):
    logits, labels = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)), torch.arange(4)
    expected = 2 * F.cross_entropy(logits, labels) - F.cross_entropy(logits, labels, label_smoothing=-alpha)
    torch.testing.assert_close(NegativeSmoothing().loss(logits, Batch(None, labels, done)), expected)


def test_a_network_that_flattens_with_view_can_be_trained():
    network = torch.nn.Sequential(
        Masked(torch.nn.Conv2d(3, 4, 3), after=lambda features: features.view(len(features), -1)),
        torch.nn.Linear(144, 2),
    )
    images, labels = random_images(16, 8), torch.arange(16) % 2
    classifier = wrapped(network, 8)
    fit(classifier, Examples((255 * images).byte(), labels), Recipe(augment=False), Host(CPU))
    assert torch.equal(classifier(images).argmax(1), labels)


def test_training_never_overwrites_a_model(orl, orl_model):
    with pytest.raises(InputError, match="already exists"):
        mia_eval.train(orl.train, orl_model)
