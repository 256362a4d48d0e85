import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from mia_eval.contracts.discovery import entries
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import Access, InversionAttack
from tests.helpers import TINY, network_of, refused

SETS = [part for key, value in TINY.items() for part in ("--set", f"{key}={json.dumps(value)}")]


@pytest.mark.parametrize("bare", [False, True])
def test_a_class_count_that_does_not_match(cli, orl, orl_model, tmp_path, bare):
    (tmp_path / "train").mkdir()
    for folder in sorted(orl.train.iterdir())[:38]:
        (tmp_path / "train" / folder.name).symlink_to(folder)
    torch.save(network_of(orl_model).state_dict(), tmp_path / "bare.pt")
    result = cli(
        "audit", tmp_path / "bare.pt" if bare else orl_model, "--private", tmp_path / "train", "--out", tmp_path / "run"
    )
    refused(result, "40 outputs", "38 class folders", "data.class_names")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "inversion.clases=3"], "Did you mean 'classes'"),
        (["--profile", "faces-hi-res"], "Did you mean 'faces-hires'"),
        (["--set", "reconstruction.splits=[layer9]"], "no module 'layer9'"),
        (["--set", "inversion.classes=[40]"], "from 0 to 39"),
        (["--device", "abacus"], "cannot be used"),
    ],
)
def test_a_wrong_option(cli, orl_model, tmp_path, arguments, words):
    refused(cli("audit", orl_model, "--out", tmp_path / "run", *arguments), words)


def test_an_inconclusive_audit_shuts_the_gate(cli, orl_model, tmp_path):
    command = ("audit", orl_model, "--out", tmp_path / "run", "--offline", *SETS)
    result = cli(*command)
    assert result.status == 0 and result.out.startswith("Inconclusive.") and "report.html" in result.out
    assert cli(*command, "--fail-on", "high").status == 1


def test_a_failed_run_exits_with_3(cli, orl_model, tmp_path, register):
    class Broken(InversionAttack):
        name = "broken"
        access = frozenset({Access.SCORES})

        def run(self, context):
            return 1 / 0

    register(Broken)
    result = cli("audit", orl_model, "--out", tmp_path / "run", *SETS, "--set", "inversion.attacks=[broken]")
    assert result.status == 3 and "ZeroDivisionError" in result.err


def test_inspect_prints_the_reports_model(cli, orl, orl_model, orl_run):
    result = cli("inspect", orl_model, "--private", orl.train, "--holdout", orl.test, "--json")
    assert json.loads(result.out) == json.loads((orl_run.folder / "report.json").read_text())["model"]
    assert "layer1, layer2" in cli("inspect", orl_model).out


def test_every_plugin_is_listed_and_documented(cli):
    listed = json.loads(cli("plugins", "list", "--json").out)
    assert {"kind": "attack", "name": "posterior", "package": "mia-eval"} in listed
    assert {row["kind"] for row in listed} == {"attack", "prior", "smoother", "defense", "judge"}
    for plugin in (entry.plugin for entry in entries()):
        shown = cli("plugins", "show", plugin.name).out
        assert plugin.__doc__.splitlines()[0] in shown
        assert all(field.description and field.description in shown for field in plugin.model_fields.values())
        assert plugin.model_validate({k: v for k, v in plugin().spec().items() if k != "name"}) == plugin()
    refused(cli("plugins", "show", "pap"), "Did you mean")


def test_a_shown_profile_can_be_saved_and_used(cli, tmp_path):
    assert "faces-hires" in cli("profiles", "list").out
    (tmp_path / "copy.yaml").write_text(shown := cli("profiles", "show", "faces-hires").out)
    assert yaml.safe_load(shown)["inversion"]["attacks"][0] == {"name": "ppa", "steps": 70, "candidates": 20}
    assert ProfileSource.read(tmp_path / "copy.yaml").resolve() == ProfileSource.read("faces-hires").resolve()


def test_output_survives_a_terminal_without_unicode():
    command = [sys.executable, "-m", "mia_eval", "profiles", "show", "faces-hires"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, b"\\u2192" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["profiles", "list"],
        ["audit", "model.pt", "--set", "sed=1"],
        ["audit", "model.pt", "--profile", __file__],
        ["sweep", __file__, "--out", "x"],
    ],
)
def test_quick_answers_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mia_eval", *arguments], capture_output=True, text=True
    )
    assert "mia_eval.cli" in result.stderr and " torch" not in result.stderr
