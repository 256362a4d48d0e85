import re
from collections import OrderedDict
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import mia_eval
from mia_eval import InputError
from mia_eval.networks.catalogue import build
from mia_eval.sdk import FramedPrior, Streams, Tangents
from mia_eval.search.views import random_erasure
from mia_eval_builtin.defenses.bido import coco, gaussian_kernel, hsic
from mia_eval_builtin.defenses.ssd import SSD, moved
from tests.helpers import CPU, REFERENCE, ROOT, audit, network_of, random_images

PRIOR = {"name": "linear", "directions": 30}
TRAINED = [
    "bido",
    {"name": "bido", "measure": "coco"},
    "negative-smoothing",
    "tl-dmi",
    "mid",
    {"name": "misalign", "prior": PRIOR, "beta": 0.3},
]


def test_bidos_terms_match_the_reference():
    stored = {name: torch.from_numpy(np.asarray(value)) for name, value in np.load(REFERENCE / "bido.npz").items()}
    hidden = gaussian_kernel(stored["hidden"], 5)
    others = {"input": gaussian_kernel(stored["inputs"], 5), "label": stored["one_hot"] @ stored["one_hot"].T}
    for measure in (hsic, coco):
        for name, other in others.items():
            torch.testing.assert_close(measure(hidden, other), stored[f"{measure.__name__}_{name}"], rtol=1e-4, atol=0)


def own_loop(defense, steps=60):
    """Four faces of the prior, with noise. Returns the network before and after, and the images."""
    torch.manual_seed(0)
    blocks = {
        f"block{at}": nn.Sequential(nn.Conv2d(3 + 5 * (at > 0), 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU())
        for at in range(3)
    }
    network = nn.Sequential(OrderedDict(**blocks, flat=nn.Flatten(), head=nn.Linear(32, 4)))
    before, labels = deepcopy(network), torch.arange(32) % 4
    prior = FramedPrior(mia_eval.load_prior(**PRIOR), 16, CPU)
    images = 2 * prior.images(torch.randn(4, 30)[labels] + 0.3 * torch.randn(32, 30)) - 1
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    step = mia_eval.defended_step(network, optimiser, defense, size=16, mean=0.5, std=0.5)
    for number in range(steps):
        network.train()
        for group in optimiser.param_groups:
            group["lr"] = 0.02 * max(0, 1 - 1.3 * number / steps)  # so that BatchNorm's statistics catch up
        step(images, labels, number / steps)
    return before.eval(), network.eval(), images, labels


@pytest.mark.parametrize("defense", TRAINED, ids=str)
def test_each_defense_works_in_a_users_own_loop(defense):
    before, network, images, labels = own_loop(defense)
    assert torch.equal(network(images).argmax(1), labels)
    assert network.state_dict().keys() == before.state_dict().keys()
    assert not torch.equal(network.head.weight, own_loop({"name": "negative-smoothing", "alpha": 0})[1].head.weight)


@pytest.mark.parametrize("defense", TRAINED, ids=str)
def test_each_defense_trains_a_transformer(defense):
    def stepped(defense):
        torch.manual_seed(0)
        network = build("test_vit", 4, 32)
        step = mia_eval.defended_step(
            network, torch.optim.SGD(network.parameters(), 0.1), defense, size=32, mean=0.5, std=0.5
        )
        step(2 * random_images(8, 32) - 1, torch.arange(8) % 4, 0.9)
        return torch.cat([one.flatten() for one in network.parameters()])

    weights = stepped(defense)
    assert weights.isfinite().all() and not torch.allclose(weights, stepped({"name": "negative-smoothing", "alpha": 0}))


def test_bido_lowers_dependence_on_the_input_and_raises_it_on_the_label():
    def dependence(**weights):
        _, network, images, labels = own_loop({"name": "bido", "measure": "coco", **weights})
        hidden, one_hot = gaussian_kernel(network[:3](images), 5), F.one_hot(labels).float()
        return coco(hidden, gaussian_kernel(images, 5)), coco(hidden, one_hot @ one_hot.T)

    plain = dependence(inputs=0, labels=0)
    assert dependence(inputs=500, labels=0)[0] < 0.8 * plain[0] and dependence(inputs=0, labels=50)[1] > 1.2 * plain[1]


def test_tl_dmi_freezes_weights_and_statistics_up_to_its_module():
    before, after, *_ = own_loop({"name": "tl-dmi", "until": "block1"}, steps=3)
    same = {name for name, tensor in after.state_dict().items() if torch.equal(tensor, before.state_dict()[name])}
    assert same == {name for name in before.state_dict() if name.startswith(("block0", "block1"))}


def test_mid_leaves_a_head_of_the_bottlenecks_rank():
    network = own_loop({"name": "mid", "width": 2})[1]
    assert torch.linalg.matrix_rank(network.head.weight, rtol=1e-4) == 2


def test_the_alignment_terms_move_the_score_each_its_own_way():
    def score(name, beta):
        _, network, images, labels = own_loop({"name": name, "prior": PRIOR, "beta": beta, "gradient": "class"})
        logits = network(images.requires_grad_())
        pull = torch.autograd.grad((logits[range(32), labels] - logits.mean(1)).sum(), images)[0]
        prior = FramedPrior(mia_eval.load_prior(**PRIOR), 16, CPU)
        return Tangents.of(prior).score(prior.origin(32), pull).mean()

    plain = score("misalign", 0)
    assert score("misalign", 2) < 0.7 * plain and score("alignment-aware", 2) > 1.3 * plain


@given(st.integers(0, 10_000), st.floats(0, 2.5), st.floats(0.1, 30))
def test_ssd_spends_its_budget_and_only_ever_nears_the_goal(seed, budget, sharpness):
    own, goal = (sharpness * torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(seed))).double().softmax(2)
    found, apart = moved(own, goal, torch.full((3, 1), budget)), (own - goal).abs().sum(1)
    torch.testing.assert_close(found.sum(1), torch.ones(3).double(), atol=1e-6, rtol=0)
    torch.testing.assert_close((found - own).abs().sum(1), apart.clamp(max=budget), atol=1e-6, rtol=0)
    torch.testing.assert_close((found - goal).abs().sum(1), (apart - budget).clamp_min(0), atol=1e-6, rtol=0)


def test_ssd_serves_a_class_mean_when_unsure_and_survives_zeros():
    answers = torch.tensor([[0.8, 0.2, 0.0], [0.6, 0.4, 0.0], [0.0, 1.0, 0.0]]).log()
    defense = SSD(temperature=1e-3).calibrated([(answers, torch.tensor([0, 0, 1]))])
    served = defense.outputs(torch.tensor([[0.6, 0.35, 0.05], [0.0, 0.0, 1.0]]).log(), Streams.keyed(range(2))).exp()
    torch.testing.assert_close(served, torch.tensor([[0.7, 0.3, 0.0], [0.0, 0.0, 1.0]]), atol=1e-5, rtol=0)


def test_a_model_that_was_saved_with_ssd_is_served_through_it(orl, pixel_judge, tmp_path):
    for name in (None, "ssd"):
        mia_eval.train(orl.test, tmp_path / f"{name}.pt", arch="test_resnet", size=32, defense=name, set={"epochs": 3})
    assert torch.equal(network_of(tmp_path / "None.pt").fc.weight, network_of(tmp_path / "ssd.pt").fc.weight)
    attacks = [{"name": "posterior", "steps": 2}, {"name": "look-alike", "pool": 60, "top": 3}]
    base = {"inversion.attacks": attacks, "inversion.classes": 5, "reconstruction": None, "alignment": None}
    base |= {"framing": "fixed", "judge": "pixels"}

    def run(model, **overrides):
        report = audit(tmp_path / model, tmp_path / "run", base | overrides, private=orl.test)
        seen = [[(report.folder / name).read_bytes() for name in one.images] for one in report.inversion.attacks]
        return report.inversion.defense, *seen

    plain, stored, named = run("None.pt"), run("ssd.pt"), run("None.pt", **{"inversion.defense": "ssd"})
    assert stored == named and stored[0] == "ssd" and stored[1] == plain[1] and stored[2] != plain[2]
    with pytest.raises(InputError, match="learns from the training images"):
        audit(tmp_path / "None.pt", tmp_path / "run", base | {"inversion.defense": "ssd"})


def test_the_documented_lines_run():
    images, labels = 2 * random_images(8, 64) - 1, torch.arange(8) % 2
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, 2))
    names = {
        "model": model,
        "loader": [(images, labels)],
        "epochs": 30,
        "optimiser": torch.optim.Adam(model.parameters(), 0.01),
    }
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "defenses.md").read_text(), re.DOTALL)[:2]:
        exec(block, names)
    assert torch.equal(names["probabilities"].argmax(1), labels)


@pytest.mark.parametrize(
    ("defense", "words"),
    [("ssd", "defended_outputs"), ("nopeek", "mia-eval train"), ({"name": "bido", "layers": ["blok1"]}, "block1")],
)
def test_a_defense_that_cannot_work_in_a_loop_says_so(defense, words):
    with pytest.raises(InputError, match=words):
        own_loop(defense)


def test_tl_dmi_asks_for_a_public_start(orl, tmp_path):
    with pytest.raises(InputError, match="init=timm/"):
        mia_eval.train(orl.test, tmp_path / "model.pt", defense="tl-dmi")


def test_erasing_hides_one_box_of_the_stated_area():
    hidden = random_erasure(torch.zeros(200, 1, 64, 64), Streams.keyed(range(200)), 0.4)[:, 0] > 0
    areas = hidden.float().mean((1, 2))
    assert 0.09 < areas.min() < 0.12 and 0.37 < areas.max() < 0.42
    assert torch.equal(hidden, hidden.any(2, keepdim=True) & hidden.any(1, keepdim=True))
