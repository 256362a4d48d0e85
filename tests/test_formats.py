"""What users have stored must keep opening. Never regenerate these examples: add one for each new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import shufflenet_v2_x0_5

import mia_eval
from mia_eval import InputError
from mia_eval.engine.cast import Cast
from mia_eval.engine.store import check_folder
from mia_eval.profile.loading import ProfileSource
from mia_eval_builtin.priors.stylegan2_files import read_generator
from tests.helpers import REFERENCE, audit

RUN = Path(__file__).parent / "formats" / "run-1"


def saved_model(path, version):
    card = {
        "format": version,
        "arch": "shufflenet_v2_x0_5",
        "size": 40,
        "mean": [0.1, 0.2, 0.3],
        "std": [1, 1, 1],
        "class_names": ["b", "a"],
        "defense": {"name": "negative-smoothing", "alpha": -0.05},
        "recipe": {"epochs": 1},
        "accuracy": 0.5,
    }
    torch.save({"mia_eval": card, "state_dict": shufflenet_v2_x0_5(num_classes=2).state_dict()}, path)
    return path


def saved_prior(path, version):
    codes = torch.full((1, 12), 100, dtype=torch.int8)
    tensors = {"mean": torch.full((3, 2, 2), 0.5), "codes": codes, "scales": torch.tensor([0.001])}
    save_file(tensors, path, {"mia_eval": json.dumps({"kind": "linear", "format": version, "licence": "CC0"})})
    return path


def holds(now, then):
    """Whether every stored value is still there. Keys may have been added."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then, strict=True)) if isinstance(then, list) else now == then


def test_a_model_of_format_1(tmp_path):
    info = mia_eval.inspect(saved_model(tmp_path / "model.pt", 1))
    assert (info.size, info.mean, info.defense) == (40, (0.1, 0.2, 0.3), "negative-smoothing")


def test_a_model_of_format_2_with_what_its_defense_learnt(tmp_path):
    stored = torch.load(saved_model(tmp_path / "model.pt", 2))
    defense = {"name": "shredder", "split": "stage2", "scale": 1.0, "entries": 2, "gamma": 0.001}
    stored["mia_eval"] |= {"defense": defense, "split": "stage2"}
    torch.save(stored | {"guard": {"noise": torch.ones(2, 48 * 5 * 5)}}, tmp_path / "model.pt")
    info = mia_eval.inspect(tmp_path / "model.pt")
    assert (info.defense, info.splits) == ("shredder", ["stage2"])


def test_a_model_of_format_2_with_a_defense_of_its_outputs(tmp_path):
    stored = torch.load(saved_model(tmp_path / "model.pt", 2))
    stored["mia_eval"] |= {"defense": {"name": "ssd", "temperature": 0.1, "epsilon": 0.5}, "split": None}
    torch.save(stored | {"guard": {"outputs/": torch.zeros(0), "outputs/table": torch.eye(2)}}, tmp_path / "model.pt")
    overrides = {"inversion.attacks": [{"name": "look-alike", "pool": 4}], "reconstruction": None, "alignment": None}
    assert audit(tmp_path / "model.pt", tmp_path / "run", overrides | {"framing": "fixed"}).inversion.defense == "ssd"


def test_a_stylegan2_of_format_1(tmp_path):
    """NVIDIA's names and scaling, as safetensors."""
    original = mia_eval.load_prior("stylegan2", weights=REFERENCE / "stylegan2-32.pkl")
    tensors = {name: one.clone() for name, one in read_generator(REFERENCE / "stylegan2-32.pkl").tensors.items()}
    save_file(
        tensors, tmp_path / "prior", {"mia_eval": json.dumps({"kind": "stylegan2", "format": 1, "licence": "CC0"})}
    )
    prior, noise = mia_eval.load_prior("stylegan2", weights=tmp_path / "prior"), torch.ones(1, original.noise_size)
    assert torch.equal(prior.latents(noise), original.latents(noise)) and prior.weights.licence == "CC0"


def test_a_prior_of_format_1(tmp_path):
    prior = mia_eval.load_prior("linear", weights=saved_prior(tmp_path / "prior", 1))
    torch.testing.assert_close(prior.decode(torch.tensor([[2.0]])), torch.full((1, 3, 2, 2), 0.7))


def test_a_run_of_format_1(tmp_path):
    """An audit of a random network on pictures of noise, without its units and rendered reports."""
    run = shutil.copytree(RUN, tmp_path / "run")
    check_folder(run)
    assert Cast.of(ProfileSource.read(run / "profile.yaml").resolve()).inverters["posterior"].steps == 2
    report = mia_eval.render(run)
    assert holds(json.loads((run / "report.json").read_text()), json.loads((RUN / "report.json").read_text()))
    assert report.model.sha256 in (run / "report.html").read_text()


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "report.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        mia_eval.render(tmp_path)
    with pytest.raises(InputError, match="Upgrade"):
        mia_eval.inspect(saved_model(tmp_path / "model.pt", 3))
    with pytest.raises(InputError, match="Upgrade"):
        mia_eval.load_prior("linear", weights=saved_prior(tmp_path / "prior", 2))
