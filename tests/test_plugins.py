import json
import shutil
import subprocess
import sys

import pytest
import torch

import mia_eval
from mia_eval.contracts import discovery
from mia_eval.sdk import Access, Defense, Inversion, InversionAttack, Judge, JudgePlugin, Smoother, Weights
from tests.helpers import REFERENCE, ROOT, commands, refused


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages that this process sees, for one test."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(discovery, "_faults", {})
    discovery.manager.cache_clear()
    yield folder
    discovery.manager.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") if module else ""):
            del sys.modules[name]


def install(source, site):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*command, site, source], check=True, capture_output=True)


def plant(site, name, code, requires="mia-eval"):
    (site / f"{name}.py").write_text(f"from mia_eval.sdk import *\n{code}")
    (about := site / f"{name}-1.0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n")
    (about / "entry_points.txt").write_text(f"[mia_eval]\nplugins = {name}\n")


def test_every_built_in_conforms():
    results = mia_eval.check_plugins("mia-eval", options={"stylegan2": {"weights": REFERENCE / "stylegan2-32.pkl"}})
    assert [result for result in results if result.status == "failed"] == []
    assert {one.plugin for one in results if one.status == "skipped"} <= {
        "judge facenet",
        "judge inception",
        "judge dinov2",
        "prior dcgan",
        "prior module",
        "prior vae",
    }


def test_three_commands_take_a_new_plugin_to_its_row_in_a_report(site, orl, orl_model, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(orl_model, "model.pt")
    shutil.copytree(orl.test, "train")
    new, pip, audit, check = commands(ROOT / "docs" / "plugins.md")
    assert cli(*new[1:]).status == 0
    install(tmp_path / pip[-1], site)
    discovery.manager.cache_clear()
    small = ("inversion.attacks.look-alike.pool=50", "framing=fixed", "inversion.classes=4")
    assert cli(*audit[1:], "--out", "run", *(f"--set={one}" for one in small)).status == 0
    assert cli(*check[1:]).out.split() == ["passed", "attack", "my-attack"]

    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert (report["inversion"]["attacks"][0]["name"], report["inversion"]["attacks"][0]["queries"]) == (
        "my-attack",
        200,
    )
    assert {"kind": "attack", "name": "my-attack", "package": "my-attack", "version": "0.1.0"} in report["provenance"][
        "plugins"
    ]
    assert len((tmp_path / "my-attack" / "my_attack" / "__init__.py").read_text().splitlines()) < 30
    own_test = {}
    exec((tmp_path / "my-attack" / "tests" / "test_my_attack.py").read_text(), own_test)
    own_test["test_it_conforms"]()
    for name in ("my-attack", "posterior", "json", "../up", "Mine"):
        refused(cli("plugins", "new", name, "--out", tmp_path))


def test_the_example_package_conforms_and_its_profile_runs(site, orl, orl_model, tmp_path, cli):
    install(shutil.copytree(ROOT / "plugins" / "example", tmp_path / "example"), site)
    result = cli("plugins", "check", "mia-eval-example")
    assert result.status == 0 and result.out.count("passed") == 6, result.out
    assert "Every plugin of the example" in cli("profiles", "list").out
    overrides = {"inversion.classes": 3, "inversion.attacks.look-alike.pool": 50, "reconstruction.splits": "layer1"}
    report = mia_eval.audit(orl_model, profile="example", private=orl.test, out=tmp_path / "run", set=overrides)
    assert len([one for one in report.provenance.plugins if one.package == "mia-eval-example"]) == 6


HOOK = "@hookimpl\ndef mia_eval_plugins():\n    return [Own]\n"
SMOOTHER = "class Own(Smoother):\n    name = {!r}\n    def neighbours(self, images, rng): return images\n" + HOOK


def test_bad_packages_are_named_and_the_rest_work(site, cli):
    packages = {
        "crashes": ("import no_such_module", "did not load"),
        "exits": ("raise SystemExit(1)", "did not load"),
        "old_hook": ("@hookimpl\ndef mia_eval_attacks(): ...", "out of date"),
        "old_arguments": ("@hookimpl\ndef mia_eval_plugins(registry): ...", "did not load"),
        "old_base": ("class Own(Smoother):\n    name = 'x'\n" + HOOK, "lacks neighbours()"),
        "bad_hook": (HOOK, "NameError"),
        "no_plugin": ("Own = 3\n" + HOOK, "not a subclass"),
        "clashes": (SMOOTHER.format("taa"), "a built-in's name"),
    }
    for name, (code, _) in packages.items():
        plant(site, name, code)
    plant(site, "future", SMOOTHER.format("new"), requires="mia_eval>=99")
    for name, plugin in (("good", "fine"), ("first", "twin"), ("second", "twin")):
        plant(site, name, SMOOTHER.format(plugin))
    result = cli("plugins", "list", "--json")
    smoothers = {(row["name"], row["package"]) for row in json.loads(result.out) if row["kind"] == "smoother"}
    assert smoothers == {
        ("paa", "mia-eval"),
        ("taa", "mia-eval"),
        ("fine", "good"),
        ("twin", "first"),
        ("twin", "second"),
    }
    for name, (_, words) in (packages | {"future": ("", "needs mia-eval>=99")}).items():
        assert any(f"'{name}'" in line and words in line for line in result.err.splitlines()), name
    assert cli("plugins", "check", "crashes").status == 1
    refused(cli("audit", "model.pt", "--set", "alignment.smoothers=[twin]"), "first", "second")


def attack(run, access=(Access.SCORES,)):
    members = {"name": "own", "access": frozenset(access), "run": lambda _, context: Inversion(run(context))}
    return type("Own", (InversionAttack,), {"__doc__": "Own.", "__module__": "own", **members})


def other(base, **members):
    return type("Own", (base,), {"__doc__": "Own.", "__module__": "own", "name": "own", **members})


def typical(context):
    return context.prior.images(context.prior.origin(len(context.classes)))


@pytest.mark.parametrize(
    ("plugin", "words"),
    [
        (attack(lambda context: typical(context)[:1]), "N×3×H×W"),
        (attack(lambda context: 255 * typical(context)), "[0, 1]"),
        (attack(lambda context: torch.rand_like(typical(context))), "context.rng"),
        (attack(lambda context: context.target.logits(typical(context))), "Access.GRADIENTS"),
        (attack(lambda context: context.prior.source.gain.mul_(2) * typical(context) * 0), "Tune a copy"),
        (attack(typical), "own class"),
        (other(Smoother, neighbours=lambda _, images, rng: images.detach()), "differentiable"),
        (other(Smoother, neighbours=lambda _, images, rng: images - images.mean() / 2), "its own image"),
        (other(Defense), "must override"),
        (other(Defense, outputs=lambda _, scores, rng: scores.exp()), "log-probabilities"),
        (other(Defense, loss=lambda _, logits, batch: logits.square().mean()), "still learn"),
        (other(JudgePlugin, load=lambda _, __: Judge(lambda x: 0 * x[:, 0, 0], 8, Weights("", "x", ""))), "different"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_suite_catches_real_mistakes(register, plugin, words):
    register(plugin)
    (result,) = mia_eval.check_plugins("own")
    assert result.status == "failed" and words in result.detail
