import re
import shlex
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import mia_eval
from mia_eval.networks.opening import open_model
from mia_eval.profile.schema import ModelOptions
from mia_eval.sdk import FramedPrior, Host, InversionContext, Streams, TargetView
from mia_eval.target.access import Target
from mia_eval.target.classifier import Classifier, Preprocessing

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
REFERENCE = Path(__file__).parent / "reference"
HALF = (0.5, 0.5, 0.5)
STATED = {"model.size": 64, "model.mean": 0.5, "model.std": 0.5}
INVERSION_ONLY = {
    "reconstruction": None,
    "alignment": None,
    "inversion.attacks.posterior.steps": 60,
    "inversion.attacks.look-alike.pool": 500,
}
TINY = {
    **INVERSION_ONLY,
    "inversion.classes": 6,
    "framing": "fixed",
    "inversion.attacks.posterior.steps": 5,
    "inversion.attacks.look-alike.pool": 50,
}


def audit(model, out, overrides=INVERSION_ONLY, **options):
    return mia_eval.audit(model, out=out, set=overrides, offline=True, **options)


def commands(page):
    """Each command in a page's shell blocks, as a list of words."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", " ").splitlines()]


def refused(result, *words):
    assert (result.status, result.out, result.err.count("error:")) == (2, "", 1), result.err
    assert "Traceback" not in result.err and all(word in result.err for word in words), result.err


def statuses(report):
    return {check.name: check.status for check in report.checks}


def failed(report):
    return {name for name, status in statuses(report).items() if status == "failed"}


def network_of(path):
    return open_model(path, ModelOptions(), Host(CPU)).candidates[0].network.eval()


def wrapped(network, size=64):
    return Classifier(network.eval().requires_grad_(False), Preprocessing(size, HALF, HALF))


def random_images(count, size, seed=0):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


def small_network(classes=10, seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, classes)),
    )
    return with_statistics(network)


def with_statistics(network, size=32):
    """Fresh BatchNorm layers are the identity, which would hide any mistake in folding them."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, -0.3, 0.3)
    with torch.no_grad():
        network.train()(2 * random_images(16, size) - 1)
    return network.eval()


def inversion_context(network, attack, prior, classes, size):
    """What the engine would hand to the attack, its artefacts made."""
    framed = FramedPrior(prior, size, CPU)
    target = Target.prepare(wrapped(network, size), random_images(8, size), bfloat16=False)
    view = TargetView(target, attack.access)

    def context(artefacts, keys):
        rng = Streams.keyed(keys)
        return InversionContext(
            prior=framed, public=None, artefacts=artefacts, rng=rng, target=view, classes=torch.tensor(classes)
        )

    made = {}
    for name, recipe in attack.prepare().items():
        made[name] = recipe.make(context(made, [name]))
    return context(made, classes)


def save_images(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        pixels = np.asarray(image.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0))
        Image.fromarray(pixels).save(folder / f"{number:04}.png")
    return folder
