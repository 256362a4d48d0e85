import pytest
import torch
from torchvision import models

import mia_eval
from mia_eval import InputError
from mia_eval.engine.class_names import class_orders
from tests.helpers import STATED, TINY, audit, network_of, small_network


def test_a_vision_transformers_size_is_read_from_its_weights(tmp_path):
    torch.save(models.vit_b_32(num_classes=3, image_size=96).state_dict(), tmp_path / "vit.pt")
    info = mia_eval.inspect(tmp_path / "vit.pt")
    assert (info.arch, info.size, len(info.splits)) == ("vit_b_32", 96, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("layer3.1.conv2.weight"), "layer3.1.conv2.weight is missing"),
        (lambda weights: weights.update(extra=torch.ones(1)), "extra is extra"),
        (lambda weights: weights["fc.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_loading_is_strict(tmp_path, change, message):
    weights = models.resnet18(num_classes=5).state_dict()
    change(weights)
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        mia_eval.inspect(tmp_path / "model.pt")


def test_of_several_sets_of_weights_the_audited_one_is_named(tmp_path):
    plain, averaged = (models.resnet18(num_classes=classes).state_dict() for classes in (3, 4))
    torch.save(
        {"ema": averaged, "state_dict": {f"net.{name}": value.half() for name, value in plain.items()}},
        tmp_path / "model.ckpt",
    )
    first, second = (mia_eval.inspect(tmp_path / "model.ckpt", set={"model.key": key}) for key in (None, "ema"))
    assert (first.classes, first.part, second.classes) == (3, "state_dict (the file also holds ema)", 4)
    with pytest.raises(InputError, match="Did you mean 'ema'"):
        mia_eval.inspect(tmp_path / "model.ckpt", set={"model.key": "emma"})


def test_a_grey_stem_and_a_dropout_head(orl, orl_model, tmp_path):
    network = network_of(orl_model)
    network.conv1.weight.data = network.conv1.weight.sum(1, keepdim=True)
    network.fc = torch.nn.Sequential(torch.nn.Dropout(), network.fc)
    torch.save(network.state_dict(), tmp_path / "grey.pt")
    info = mia_eval.inspect(tmp_path / "grey.pt", private=orl.test, set={"model.size": 64})
    assert (info.channels, info.accuracy) == ("grey", mia_eval.inspect(orl_model, private=orl.test).accuracy)
    assert audit(tmp_path / "grey.pt", tmp_path / "run", TINY | STATED).inversion.attacks[0].name == "posterior"


@pytest.mark.parametrize("known", [{"model.size": 64}, STATED])
def test_swapped_channels_are_found(lfw, lfw_model, known):
    network = network_of(lfw_model)
    plain = mia_eval.inspect(network, private=lfw.test, set=known)
    network.conv1.weight.data = network.conv1.weight.flip(1)
    swapped = mia_eval.inspect(network, private=lfw.test, set=known)
    assert (plain.channels, swapped.channels, swapped.accuracy) == ("rgb", "bgr", plain.accuracy)


@pytest.mark.parametrize(
    "pack", [lambda h, o: (h, o), lambda h, o: [o, h], lambda h, o: (o, {"h": h}), lambda h, o: {"logits": o, "h": h}]
)
def test_logits_are_found_among_other_outputs(pack):
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = small_network()[:-1], torch.nn.Linear(64, 7)

        def forward(self, images):
            features = self.body(images)
            return pack(features, self.head(features))

    assert mia_eval.inspect(Packed()).classes == 7


def test_preprocessing_and_class_order_are_found_by_accuracy(orl, tmp_path):
    """A model of 48 pixels and ImageNet's normalisation, whose folders count 1, 2, ..., 10."""
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    for style, folder in (("02", "padded"), ("", "plain")):
        (tmp_path / folder).mkdir()
        for number in range(1, 13):
            (tmp_path / folder / format(number, style)).symlink_to(orl.train / f"person{number:02}")
    mia_eval.train(
        tmp_path / "padded",
        tmp_path / "own.pt",
        arch="test_resnet",
        size=48,
        set={"mean": mean, "std": std, "epochs": 30, "batch": 32},
    )
    torch.save(network_of(tmp_path / "own.pt").state_dict(), tmp_path / "bare.pt")
    info = mia_eval.inspect(tmp_path / "bare.pt", private=tmp_path / "plain", set={"model.arch": "test_resnet"})
    assert (info.size, info.mean, info.std, info.preprocessing) == (48, mean, std, "measured")
    assert info.accuracy > 0.95
    assert "by number" in info.class_order
    assert mia_eval.inspect(tmp_path / "own.pt").model_dump(include={"size", "mean", "preprocessing"}) == {
        "size": 48,
        "mean": mean,
        "preprocessing": "stored",
    }


def test_class_orders():
    assert list(class_orders(["2", "10", "1"])) == [("1", "10", "2"), ("1", "2", "10")]
    assert list(class_orders(["a", "B"])) == [("B", "a"), ("a", "B")]


def test_a_model_at_chance_stops_the_audit_unless_its_preprocessing_is_stated(orl):
    with pytest.raises(InputError, match="no better than chance"):
        mia_eval.inspect(small_network(40), private=orl.train)
    stated = {"model.size": 32, "model.mean": 0.5, "model.std": 0.5}
    assert mia_eval.inspect(small_network(40), private=orl.train, set=stated).accuracy < 0.15


def test_without_data_the_profile_supplies_the_size():
    info = mia_eval.inspect(models.resnet18(num_classes=4), profile="faces-hires")
    assert (info.size, info.preprocessing, info.splits) == (224, "assumed", ["layer1", "layer2", "layer3", "layer4"])


def test_class_names_can_be_listed(orl, orl_model, tmp_path):
    names = sorted(path.name for path in orl.train.iterdir())
    (tmp_path / "names.txt").write_bytes("\r\n".join([*reversed(names), "", ""]).encode("utf-8-sig"))
    assert mia_eval.inspect(orl_model, private=orl.train).accuracy > 0.95
    assert (
        mia_eval.inspect(orl_model, private=orl.train, set={"data.class_names": tmp_path / "names.txt"}).accuracy < 0.05
    )
