"""Files that carry code, are damaged, or are no model at all."""

import io
import json
import os
import pickle
import warnings
import zipfile
from contextlib import suppress
from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from torch import nn
from torchvision import models, transforms

import mia_eval
from mia_eval import InputError
from mia_eval.networks.checkpoint import read_checkpoint
from mia_eval.networks.hub import hub_name
from mia_eval.sdk import read_weights
from tests.helpers import TINY, audit, network_of, random_images, refused, small_network


class Trap:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def hooked(trap):
    network = small_network()
    network._forward_hooks[0] = trap
    return network


@pytest.mark.parametrize(
    "write",
    [
        lambda trap, path: torch.save({"model": small_network().state_dict(), "trap": trap}, path),
        lambda trap, path: torch.save(hooked(trap), path),
        lambda trap, path: torch.save(trap, path, _use_new_zipfile_serialization=False),
        lambda trap, path: torch.save(trap, path, pickle_protocol=5),
        lambda trap, path: path.write_bytes(pickle.dumps(trap)),
        lambda trap, path: torch.save(Trap(torch.storage._load_from_bytes, pickle.dumps(trap)), path),
    ],
)
def test_a_pickle_that_would_make_a_file_is_refused(tmp_path, cli, write):
    write(Trap(open, str(tmp_path / "sprung"), "w"), tmp_path / "model.pt")
    refused(cli("audit", tmp_path / "model.pt", "--out", tmp_path / "run"), "could run code", "--trust-model")
    assert os.listdir(tmp_path) == ["model.pt"]  # noqa: PTH208


def test_a_trusted_pickle_runs(tmp_path, cli):
    torch.save({"model": small_network(), "trap": Trap(os.mkdir, str(tmp_path / "sprung"))}, tmp_path / "model.pt")
    assert cli("inspect", tmp_path / "model.pt", "--trust-model").status == 0
    assert (tmp_path / "sprung").exists()


def test_a_known_class_is_never_called_with_the_files_arguments(tmp_path):
    torch.save(Trap(nn.Linear, 3, 3), tmp_path / "model.pt")
    with pytest.raises(InputError, match="not written by"):
        read_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(transforms.Resize(32), transforms.Normalize([0.1], [0.5]), small_network()),
        lambda: models.mobilenet_v3_small(num_classes=3),
        lambda: timm.create_model("test_vit", num_classes=3, img_size=64),
        lambda: timm.create_model("test_efficientnet", num_classes=3),
    ],
)
def test_a_whole_model_of_known_layers_needs_no_trust(tmp_path, make):
    torch.save(original := make().eval(), tmp_path / "model.pt")
    assert torch.equal(network_of(tmp_path / "model.pt")(random_images(2, 64)), original(random_images(2, 64)))


def test_a_function_kept_in_a_known_layer_runs_only_if_trusted(tmp_path):
    (network := small_network())[2].forward = partial(torch.nn.functional.leaky_relu, negative_slope=0.5)
    torch.save(network, tmp_path / "model.pt")
    with pytest.raises(InputError, match="--trust-model"):
        mia_eval.inspect(tmp_path / "model.pt")
    assert mia_eval.inspect(tmp_path / "model.pt", trust_model=True).classes == 10


def test_programs_need_trust_and_are_audited_without_splits(tmp_path, cli):
    with warnings.catch_warnings(action="ignore"):
        torch.jit._script.script(small_network()).save(str(tmp_path / "script.pt"))
        torch.export.save(torch.export.export(small_network(), (random_images(4, 32),)), tmp_path / "model.pt2")
    for name, kind in (("script.pt", "TorchScript"), ("model.pt2", ".pt2")):
        refused(cli("inspect", tmp_path / name), kind, "--trust-model")
        overrides = {key: value for key, value in TINY.items() if key != "reconstruction"}
        report = audit(tmp_path / name, tmp_path / f"run-{name}", overrides, trust_model=True)
        assert report.reconstruction is None and "cannot be reached" in " ".join(report.notes)
        assert {check.name: check.status for check in report.checks}["gradients-flow"] == "passed"


def test_a_factory_in_a_profile_needs_trust(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_nets.py").write_text("from tests.helpers import small_network\nopen('sprung', 'w').close()\n")
    torch.save(small_network().state_dict(), "model.pt")
    for text in ("model: {factory: 'my_nets:small_network'}", "on_cpu: {model.factory: 'my_nets:small_network'}"):
        (tmp_path / "mine.yaml").write_text(f"extends: faces-quick\n{text}")
        refused(
            cli("audit", "model.pt", "--profile", "mine.yaml", "--device", "cpu"), "names a factory", "--trust-model"
        )
    assert not (tmp_path / "sprung").exists()
    assert cli("inspect", "model.pt", "--set", "model.factory=my_nets:small_network").status == 0
    refused(cli("inspect", "model.pt", "--set", "model.factory=my_nets:large_network"), "has no 'large_network'")


def test_a_hugging_face_folder_runs_no_code_and_states_its_preprocessing(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label={0: "b", 1: "a", 2: "c"}, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit(9)")
    stored = json.loads((tmp_path / "config.json").read_text())
    stored |= {"auto_map": {"AutoConfig": "own.Config"}, "_attn_implementation_internal": "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    processor = {"size": {"height": 32, "width": 32}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    overrides = TINY | {"reconstruction": {"attacks": {"name": "rmle", "steps": 2}, "lpips": False}}
    report = audit(tmp_path, tmp_path / "run", overrides)
    assert (report.model.size, report.model.mean, report.model.preprocessing) == (32, (0.1, 0.2, 0.3), "stored")
    assert [one.name for one in report.inversion.classes] == ["b", "a", "c"]
    assert [split.shape for split in report.reconstruction.splits][1:] == [[17, 16]] * 3
    (tmp_path / "config.json").write_text(json.dumps(stored | {"model_type": "own"}))
    with pytest.raises(InputError, match="code of its own"):
        mia_eval.inspect(tmp_path)


def test_a_hub_name_loads_and_a_mistyped_path_stays_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    names = ["models/secret", "elsewhere/secret.pt", "a/b/c", "../b", "hf://models/x", "timm/resnet18.a1_in1k"]
    assert [hub_name(name) for name in names] == [None] * 4 + ["models/x", names[-1]]
    info = mia_eval.inspect(names[-1])
    assert (info.classes, info.size, info.crop, info.std) == (1000, 224, 0.95, (0.229, 0.224, 0.225))


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


def saved(stored, **options):
    torch.save(stored, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


WEIGHTS = small_network().state_dict()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"just some notes", "not a PyTorch or safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (saved(WEIGHTS)[:-500], "cut short"),
        (save(WEIGHTS)[:-500], "cut short"),
        (b"\x08\x08\x12\x07pytorch", "onnx2torch"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (zipped("config.json", "model.weights.h5"), "Keras"),
        (bytes(128) + b"DICM", "DICOM"),
        (zipped("a/1.jpg"), "a zip of other files"),
        (saved([1, 2]), "is not a model"),
        (saved({"embedding": torch.ones(3, 3)}), "model.factory"),
        (saved({"generator": WEIGHTS, "critic": WEIGHTS}), "several sets of weights"),
        (saved({"fc.weight": torch.ones(1).expand(10**6, 10**6)}), "far larger than their data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model(cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "model.pt").write_bytes(content)
    refused(cli("audit", tmp_path / "model.pt", "--out", tmp_path / "run"), "model.pt", cause)
    assert not (tmp_path / "run").exists()


def test_too_many_classes_are_refused():
    with pytest.raises(InputError, match="limit of 1,000,000 classes"):
        mia_eval.inspect(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1_000_001)))


def test_the_format_before_torch_1_6_reads_as_the_newer_one(tmp_path):
    values = torch.arange(24.0).view(4, 6)
    kinds = (torch.half, torch.bfloat16, torch.double, torch.long, torch.uint8, torch.bool)
    stored = {f"layer.{at}": (values + at).to(kinds[at % 6]) for at in range(200)}
    stored |= {"whole": values, "view": values.T[1:3], "empty": torch.zeros(0), "parameter": nn.Parameter(values)}
    torch.save(stored | {"epoch": 3, "best": None}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    found = read_weights(tmp_path / "old.pt", "weights")
    assert (found.pop("epoch"), found.pop("best")) == (3, None)
    torch.testing.assert_close(found, stored, rtol=0, atol=0)


def test_a_whole_model_in_that_format_needs_trust(tmp_path):
    torch.save(small_network(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="--trust-model"):
        mia_eval.inspect(tmp_path / "old.pt")
    assert mia_eval.inspect(tmp_path / "old.pt", trust_model=True).classes == 10


WHOLE = [saved(WEIGHTS), saved(small_network()), save(WEIGHTS), saved(WEIGHTS, _use_new_zipfile_serialization=False)]


@given(
    st.sampled_from(range(len(WHOLE))), st.floats(0, 1), st.lists(st.tuples(st.integers(0, 2500), st.integers(0, 255)))
)
def test_a_damaged_file_opens_or_is_refused_in_words(tmp_path_factory, form, kept, changes):
    content = bytearray(WHOLE[form])
    for place, value in changes:
        content[place] = value
    (path := tmp_path_factory.getbasetemp() / "damaged.pt").write_bytes(content)
    with suppress(InputError):
        mia_eval.inspect(path)
    path.write_bytes(WHOLE[form][: int(kept * (len(content) - 1))])
    with pytest.raises(InputError):
        read_checkpoint(path)


@given(
    st.lists(st.sampled_from(["state_dict", "model", "model_state_dict"]), max_size=3),
    st.recursive(
        st.none() | st.floats() | st.text(max_size=3) | st.just(torch.ones(2, 2)),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.integers() | st.text("xyz"), inner, max_size=2),
    ),
)
def test_weights_are_found_whatever_lies_beside_them(tmp_path_factory, nests, other):
    stored = WEIGHTS
    for nest in nests:
        stored = {"other": other, nest: stored}
    torch.save(stored, path := tmp_path_factory.getbasetemp() / "nested.pt")
    torch.testing.assert_close(read_checkpoint(path).contents, dict(WEIGHTS), rtol=0, atol=0)
