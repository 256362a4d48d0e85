"""One model in every form that people save, and one set of images in every form that they keep."""

import json
import shutil
import unicodedata
import warnings
from argparse import Namespace
from collections import defaultdict
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import mia_eval
from tests.helpers import network_of

KNOWN = {"model.size": 64, "model.mean": 0.5, "model.std": 0.5, "model.channels": "rgb"}


@pytest.fixture(scope="module")
def faces(orl, tmp_path_factory):
    """The held-out faces tilted, so that the model gets some of them wrong."""
    folder = shutil.copytree(orl.test, tmp_path_factory.mktemp("faces") / "faces")
    converted(".png", lambda image: image.rotate(14, fillcolor=50))(folder)
    return folder


@pytest.fixture(scope="module")
def accuracy(faces, orl_model):
    expected = mia_eval.inspect(orl_model, private=faces).accuracy
    assert 0.4 < expected < 1  # so that a change either way would show
    return expected


def keyed(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


def lightning(network, path):
    package = ModuleType("pytorch_lightning.utilities.parsing")
    package.AttributeDict = type("AttributeDict", (dict,), {"__module__": package.__name__})
    stored = {
        "state_dict": keyed("model.", network) | {"criterion.weight": torch.ones(40)},
        "hyper_parameters": package.AttributeDict(lr=0.1),
        "optimizer_states": [torch.optim.Adam(network.parameters()).state_dict()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
    }
    with mock.patch.dict("sys.modules", {package.__name__: package, "pytorch_lightning": package}):
        torch.save(stored, path)


def on_cuda(network, path):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(network.state_dict(), path)
    assert b"cuda:0" in path.read_bytes()


def averaged(network, path):
    wrong = {name: torch.zeros_like(tensor) for name, tensor in keyed("model_ema.module.", network).items()}
    torch.save({"state_dict": wrong | keyed("net.", network)}, path)


def backbone_and_head(network, path):
    head, network.fc = network.fc, nn.Identity()
    save_file(keyed("backbone.", network) | keyed("classifier.", head), path)


def head_apart(network, path):
    head, network.fc = network.fc, nn.Identity()
    torch.save(network.state_dict(), path)
    torch.save(head.state_dict(), path.with_name("head.pt"))
    return {"set": {"model.head_file": path.with_name("head.pt")}}


def timm_folder(network, path):
    path.mkdir()
    save_file(network.state_dict(), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"architecture": "resnet18", "num_classes": 40}))


def transformers_folder(network, path):
    import transformers

    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=40
    )
    theirs = transformers.ResNetForImageClassification(config)
    ours = [network.conv1, network.bn1]
    for block in (
        block for stage in (network.layer1, network.layer2, network.layer3, network.layer4) for block in stage
    ):
        ours += [*(block.downsample or ()), block.conv1, block.bn1, block.conv2, block.bn2]
    layers = [one for one in theirs.modules() if isinstance(one, nn.Conv2d | nn.BatchNorm2d | nn.Linear)]
    for layer, source in zip(layers, [*ours, network.fc], strict=True):
        layer.load_state_dict(source.state_dict())
    theirs.save_pretrained(path, max_shard_size="20MB")


def own_class(network, path):
    path.with_name("nets.py").write_text(
        "import torch, torchvision\n"
        "def make(classes):\n"
        "    return torch.nn.Sequential(torch.nn.Identity(), torchvision.models.resnet18(num_classes=classes))\n"
    )
    torch.save(keyed("module.1.", network), path)
    return {"set": {"model.factory": f"{path.with_name('nets.py')}:make", "model.arguments.classes": 40}}


def torchscript(network, path):
    torch.jit._trace.trace(network, torch.zeros(1, 3, 64, 64)).save(str(path))
    return {"trust_model": True}


def exported(network, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(network, (torch.zeros(3, 3, 64, 64),)), file)
    return {"trust_model": True}


def saving(pack, **options):
    return lambda network, path: torch.save(pack(network), path, **options)


MODELS = {
    "bare": saving(lambda net: net.state_dict()),
    "old format": saving(lambda net: net.state_dict(), _use_new_zipfile_serialization=False),
    "state_dict, module.": saving(lambda net: {"state_dict": keyed("module.", net), "epoch": 3}),
    "model, _orig_mod.": saving(lambda net: {"model": keyed("_orig_mod.", net)}),
    "model_state_dict, model.": saving(lambda net: {"model_state_dict": keyed("model._orig_mod.", net)}),
    "beside settings": saving(
        lambda net: {
            "net": net.state_dict(),
            "args": Namespace(lr=1),
            "best": np.float32(1),
            "log": defaultdict(list, a=[1]),
        }
    ),
    "beside its optimiser": saving(lambda net: {"model": net.state_dict(), "opt": torch.optim.SGD(net.parameters())}),
    "float16": saving(lambda net: net.half().state_dict()),
    "float64": saving(lambda net: net.double().state_dict()),
    "whole": saving(lambda net: net),
    "whole, in DataParallel": saving(lambda net: {"model": nn.DataParallel(net)}),
    "safetensors": lambda network, path: save_file(network.state_dict(), path),
    **{form.__name__: form for form in (lightning, on_cuda, averaged, backbone_and_head, head_apart, own_class)},
    **{form.__name__: form for form in (timm_folder, transformers_folder, torchscript, exported)},
}


@pytest.mark.parametrize("form", MODELS)
def test_every_form_of_a_model_is_as_accurate(faces, orl_model, accuracy, tmp_path, form):
    with warnings.catch_warnings(action="ignore"):
        options = MODELS[form](network_of(orl_model), tmp_path / "model") or {}
    options["set"] = options.get("set", {}) | ({} if form == "bare" else KNOWN)
    info = mia_eval.inspect(tmp_path / "model", private=faces, **options)
    assert (info.accuracy, info.size, info.classes) == (accuracy, 64, 40)


def converted(ending, change=lambda image: image, **options):
    def convert(folder):
        for file in list(folder.glob("*/*.png")):
            image = change(Image.open(file).copy())
            file.unlink()
            image.save(file.with_suffix(ending), **options)

    return convert


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return converted(".png", lambda image: image.rotate(90), exif=exif)


def nested_and_linked(folder):
    for file in list(folder.glob("*/*.png")):
        kept = file.rename(folder.parent / f"{file.parent.name}-{file.name}")
        (file.parent / "2024" / "März").mkdir(parents=True, exist_ok=True)
        (file.parent / "2024" / "März" / unicodedata.normalize("NFD", f"é 写真 {file.name}")).symlink_to(kept)


def strays(folder):
    for name in (".DS_Store", "person01/Thumbs.db", "person01/._3.png", "README.md", ".ipynb_checkpoints/x.png"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("no image")


def as_csv(folder):
    rows = [f"{file.relative_to(folder.parent)},{file.parent.name}" for file in folder.glob("*/*")]
    (folder.parent / "labels.csv").write_text("\n".join(["path,label", *rows]))
    return folder.parent / "labels.csv"


def as_celeba(folder):
    (flat := folder.parent / "img_align_celeba").mkdir()
    rows = [
        f"{file.rename(flat / f'{number:06}.png').name} {int(file.parent.name[6:])}"
        for number, file in enumerate(sorted(folder.glob("*/*"), key=lambda file: file.name))
    ]
    (folder.parent / "identity.txt").write_text("\n".join(rows) + "\n")
    return folder.parent / "identity.txt"


IMAGES = {
    "capitals": converted(".PNG"),
    "bmp": converted(".bmp"),
    "pgm": converted(".pgm"),
    "webp": converted(".webp", lossless=True),
    "alpha": converted(".png", lambda image: image.convert("RGBA")),
    "cmyk": converted(".tiff", lambda image: image.convert("CMYK")),
    "16-bit": converted(".png", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
    "float": converted(".tif", lambda image: Image.fromarray(np.asarray(image, np.float32) / 255)),
    "exif": sideways(),
    "mixed sizes": converted(
        ".png", lambda image: image.resize((64, 64), 2) if image.getpixel((50, 50)) % 2 else image
    ),
    "zip with a top folder": lambda folder: shutil.make_archive(
        folder.parent / "faces", "zip", folder.parent, folder.name
    ),
    **{form.__name__: form for form in (nested_and_linked, strays, as_csv, as_celeba)},
}


@pytest.mark.parametrize("form", IMAGES)
def test_every_form_of_the_images_is_as_accurate(faces, orl_model, accuracy, tmp_path, form):
    folder = shutil.copytree(faces, tmp_path / "people")
    assert (
        mia_eval.inspect(network_of(orl_model), private=IMAGES[form](folder) or folder, set=KNOWN).accuracy == accuracy
    )
