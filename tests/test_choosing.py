import csv
import json
import re
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import mia_eval
from mia_eval import InputError, Report
from mia_eval.choosing.sweep_file import SweepFile
from mia_eval.contracts import discovery
from mia_eval.engine.cast import Cast
from mia_eval.measure.paired import holm, lower_p_value
from mia_eval.profile.loading import ProfileSource
from mia_eval.report.findings import Check
from tests.helpers import ROOT, refused
from tests.test_formats import RUN
from tests.test_plugins import plant

OUTSIDE = '''
class Shy(Defense):
    """Keeps the logits small."""
    name = "shy"
    weight: float = 0.1
    def loss(self, logits, batch):
        return super().loss(logits, batch) + self.weight * logits.square().mean()

class Pixels(JudgePlugin):
    name = "thumbs"
    def load(self, context):
        return Judge(lambda images: images.flatten(1), 16, Weights("none", "none", ""))

@hookimpl
def mia_eval_plugins():
    return [Shy, Pixels]
'''
SWEEP = {
    "private": "train",
    "holdout": "test",
    "train": {"arch": "test_resnet", "size": 32, "epochs": 6, "batch": 16},
    "seeds": [0, 1],
    "baselines": False,
    "defenses": [{"name": "shy", "weight": 0.5}],
    "attacks": [{"name": "posterior", "steps": 4}, {"name": "look-alike", "pool": 40}],
    "set": {
        "judge": "thumbs",
        "framing": "fixed",
        "alignment": None,
        "prior": {"name": "linear", "directions": 20},
        "precision": "float32",
    }
    | {"papers.accuracy": {"name": "classifier", "arch": "test_convnext", "epochs": 2}},
}


@pytest.fixture(scope="module")
def swept(orl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    for part in ("train", "test"):
        for person in sorted(getattr(orl, part).iterdir())[:6]:
            shutil.copytree(person, folder / part / person.name)
    plant(folder, "outside", OUTSIDE)

    def run(out="out", **changes):
        (folder / "sweep.yaml").write_text(yaml.safe_dump(SWEEP | changes))
        return mia_eval.sweep(folder / "sweep.yaml", folder / out, offline=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        discovery.manager.cache_clear()
        comparison = run()
        yield SimpleNamespace(
            folder=folder, run=run, comparison=comparison, runs=sorted((folder / "out" / "runs").iterdir())
        )
    discovery.manager.cache_clear()
    del sys.modules["outside"]


def test_an_outside_defense_gets_its_rows_in_the_latex_table(swept):
    lines = (swept.folder / "out" / "inversion-attacks.tex").read_text().splitlines()
    heading, *rows = [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line]
    assert [row[:2] for row in rows] == [
        [one, attack] for one in ("no defense", "shy (weight 0.5)") for attack in ("posterior", "look-alike")
    ]
    reports = [Report.read(run) for run in swept.runs if run.name.startswith("shy")]
    assert [report.model.training["recipe"]["seed"] for report in reports] == [0, 1]

    def paper(name):
        return [
            one.value
            for report in reports
            for one in report.inversion.papers
            if (one.name, one.attack) == (name, "posterior")
        ]

    expected = {
        r"Accuracy (\%)": [100 * report.model.accuracy for report in reports],
        r"Acc@1 (\%)": np.multiply(100, paper("Acc@1")),
        r"Acc@5 (\%)": np.multiply(100, paper("Acc@5")),
        "KNN distance": paper("KNN distance"),
    }
    for name, values in expected.items():
        shown = [float(part) for part in rows[2][heading.index(name)].split(r" $\pm$ ")]
        assert shown == pytest.approx([np.mean(values), np.std(values, ddof=1)], rel=1e-3, abs=0.051), name


def test_the_same_sweep_resumes_and_compare_agrees_with_it(swept, tmp_path):
    def stored():
        return {
            path: path.stat().st_mtime_ns
            for part in ("models", "units")
            for path in (swept.folder / "out" / part).iterdir()
        }

    before = stored()
    assert swept.run() == swept.comparison and stored() == before
    assert (swept.folder / "out").stat().st_mode & 0o077 == 0
    (risk,), (own,) = mia_eval.compare(swept.runs[::-1], tmp_path).risks, swept.comparison.risks
    assert [(one.label, one.score, one.p_value) for one in risk.entries] == [
        (label, one.score, one.p_value) for label, one in zip(("no defense", "shy"), own.entries, strict=True)
    ]


def test_baselines_split_and_output_defenses_and_a_failure(swept):
    cut = {"reconstruction.attacks": [{"name": "rmle", "steps": 3}], "reconstruction.lpips": False, "papers": None}
    defenses = [
        {"name": "dropout", "vary": {"share": [0.5]}},
        "ssd",
        {"label": "wild", "train": {"learning_rate": 1e9}},
    ]
    found = swept.run("split", seeds=0, baselines=True, split="layer1", defenses=defenses, set=SWEEP["set"] | cut)
    assert [risk.split for risk in found.risks] == [None, "layer1"] and "wild failed" in found.left_out[0]
    labels = ["no defense", "stopping early", "more weight decay", "random erasing", "dropout (share 0.5)", "ssd"]
    assert [entry.label for entry in found.risks[1].entries] == labels
    assert len(list((swept.folder / "split" / "models").glob("*.pt"))) == 5, "ssd serves the undefended model"
    assert "SSIM" in (swept.folder / "split" / "split-1-attacks.csv").read_text()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"defences": []}, "Did you mean 'defenses'"),
        ({"defenses": ["bidoo"]}, "Did you mean 'bido'"),
        ({"defenses": [{"name": "bido", "vary": {"measure": ["hsic", "cocoa"]}}]}, "measure"),
        ({"defenses": ["tl-dmi"]}, "`init`"),
        ({"defenses": ["nopeek"]}, "`split`"),
        ({"defenses": ["mid", "mid"]}, "two models called 'mid'"),
        ({"defenses": [{"beta": 1}]}, "`name` is missing"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"train": {"seed": 3}}, "under `seeds`"),
        ({"attacks": ["postrior"]}, "Did you mean 'posterior'"),
        ({"holdout": "nowhere"}, "nowhere"),
        ({"set": {"prior.module.factory": "os:abort"}}, "--trust-model"),
        ({"defenses": [{"name": "misalign", "prior": {"name": "module", "factory": "os:abort"}}]}, "--trust-model"),
        ({"defenses": [{"name": "mid", "vary": {"beta": list(range(99)), "width": list(range(99))}}]}, "limit"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_training(swept, cli, changes, words):
    (swept.folder / "wrong.yaml").write_text(yaml.safe_dump(SWEEP | changes))
    refused(cli("sweep", swept.folder / "wrong.yaml", "--out", swept.folder / "wrong"), words)
    assert not (swept.folder / "wrong").exists()


def test_the_documented_and_the_measured_sweeps_are_valid(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "defenses.md").read_text(), re.DOTALL)[1]
    )
    for file in (tmp_path / "sweep.yaml", ROOT / "benchmarks" / "defenses.yaml"):
        assert len(SweepFile.read(file, trust=False).arms(40, 5e-4)) > 6


@pytest.fixture
def forged(swept, tmp_path):
    """Writes a run in which the first `hits` of 100 people are recognised."""

    def write(name, hits, accuracy, *, defense=True, change=lambda report: None):
        report = Report.read(swept.runs[0])
        found, ranks = report.inversion, np.where(np.arange(100) < hits, 1, 2 + np.arange(100) % 40)
        found.classes = [
            found.classes[0].model_copy(update={"name": str(at), "rank": int(one)}) for at, one in enumerate(ranks)
        ]
        found.candidates, found.score, found.interval, found.grade = 100, hits, (max(0, hits - 9), hits + 9), "high"
        report.model.accuracy, report.provenance.audit_id, report.checks = accuracy, name, []
        report.model.training = {
            "defense": {"name": name} if defense else None,
            "recipe": {"epochs": len(name) * (not defense) or 5},
        }
        change(report)
        (folder := tmp_path / f"run-{len(list(tmp_path.iterdir()))}").mkdir()
        (folder / "report.json").write_text(report.model_dump_json())
        return folder

    return write


def test_the_advice_weighs_gain_cost_and_doubt(forged, tmp_path):
    def masked(report):
        report.checks = [Check(name="gradients-flow", status="failed", detail="")]

    plain = forged("plain", 50, 0.80, defense=False)
    runs = [
        forged("slight", 49, 0.81),
        forged("costly", 5, 0.50),
        forged("masking", 1, 0.80, change=masked),
        forged("worse", 60, 0.7),
    ]

    def advised(*more, **options):
        return mia_eval.compare([plain, *more], tmp_path / "out", **options).risks[0]

    risk = advised(*runs, forged("good", 25, 0.77))
    assert risk.recommended == "good" and "from 50 to 25, and costs 3 points" in risk.advice[0]
    assert {one.label for one in risk.entries if one.helps} == {"costly", "good"}
    assert {one.label for one in risk.entries if one.on_front} == {"slight", "costly", "good"}
    assert all(words in " ".join(risk.advice) for words in ("still leaks", "costly cuts", "masking is in doubt"))
    assert advised(*runs).recommended is None and advised(*runs, most_loss=30).recommended == "costly"
    broken = [Check(name="model-is-accurate", status="failed", detail="")]
    useless = forged("useless", 1, 0.02, change=lambda report: setattr(report, "checks", broken))
    assert advised(useless, most_loss=100).recommended is None
    assert advised(runs[0], runs[3]).advice[0].startswith("None helps")
    risk = advised(forged("okay", 30, 0.79), forged("shorter", 20, 0.79, defense=False))
    assert risk.recommended == "epochs: 5 → 7" and "cheap baseline" in " ".join(risk.advice)


def test_a_defense_of_the_outputs_is_in_doubt(forged, tmp_path):
    served = forged("served", 5, 0.8, change=lambda report: setattr(report.inversion, "defense", "served"))
    (risk,) = mia_eval.compare([forged("plain", 50, 0.8, defense=False), served], tmp_path / "out").risks
    assert risk.recommended is None and "met no attack that adapts" in " ".join(risk.advice)


@pytest.mark.parametrize(
    ("distortion", "accuracy", "adaptive", "recommended"),
    [
        (0.5, 0.8, True, True),
        (0.0, 0.8, False, True),
        (0.5, 0.8, False, False),
        (None, 0.8, False, False),
        (0.5, None, True, False),
    ],
)
def test_changed_features_need_an_adaptive_attack_and_a_measured_cost(
    forged, tmp_path, distortion, accuracy, adaptive, recommended
):
    def cut(report, hits=90, **effects):
        report.reconstruction, stored = (one := Report.read(RUN)).reconstruction, one.provenance.profile
        report.provenance.profile["reconstruction"], (split,) = stored["reconstruction"], report.reconstruction.splits
        (attack,) = split.attacks
        attack.adaptive = adaptive
        attack.pairs = [attack.pairs[0].model_copy(update={"rank": 1 if at < hits else 50}) for at in range(100)]
        report.reconstruction.splits = [
            split.model_copy(update={"deployed": True, "score": hits, "grade": "high", **effects})
        ]

    guarded = partial(cut, hits=10, defense="guard", distortion=distortion, accuracy=accuracy)
    runs = forged("plain", 50, 0.8, defense=False, change=cut), forged("guard", 50, 0.8, change=guarded)
    assert (mia_eval.compare(runs, tmp_path / "out").risks[1].recommended == "guard") == recommended


def test_a_sweep_attacks_without_a_smoother_too():
    profile = ProfileSource.read(SweepFile(private="a", holdout="b", defenses=[]).profile).resolve()
    assert {bool(one.smoother) for one in Cast.of(profile).inverters.values() if one.name == "posterior"} == {
        True,
        False,
    }


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda report: setattr(report.provenance, "seed", 9), "the audit's seed"),
        (lambda report: setattr(report.provenance.data[0], "sha256", "0"), "the private images"),
        (lambda report: report.provenance.profile["inversion"]["attacks"][0].update(steps=1), "posterior.steps: 4 → 1"),
        (lambda report: report.provenance.profile.update(judge=[{"name": "dlib"}]), "judge"),
        (lambda report: setattr(report.provenance.weights[0], "sha256", "0"), "weights"),
        (lambda report: report.inversion.classes.pop(), "the classes tested"),
        (lambda report: setattr(report.model, "accuracy_on", "private"), "--holdout"),
        (lambda report: setattr(report, "inversion", None), "did not test inversion"),
        (lambda report: setattr(report.provenance, "audit_id", "plain"), "the same audit"),
    ],
)
def test_runs_that_met_another_test_are_refused(forged, cli, tmp_path, change, words):
    runs = forged("plain", 50, 0.8, defense=False), forged("other", 5, 0.8, change=change)
    refused(cli("compare", *runs, "--out", tmp_path / "out"), words)


def test_labels_stay_text_in_every_format(forged, tmp_path):
    label = r"=1+1, <img src=x> | \input{x} $a_b$ 50% & [x](y)"
    mia_eval.compare([forged("plain", 50, 0.8, defense=False), forged(label, 5, 0.8)], out := tmp_path / "out")
    assert "<img src=x" not in (out / "comparison.html").read_text() + (out / "comparison.md").read_text()
    assert list(csv.reader((out / "inversion-summary.csv").read_text().splitlines()))[2][0] == f"'{label}"
    row = (out / "inversion-summary.tex").read_text().splitlines()[5]
    assert r"\input" not in row and len(re.findall(r"(?<!\\)&", row)) == 7 and not re.search(r"(?<!\\)[%$_]", row)
    assert json.loads((out / "comparison.json").read_text())["risks"][0]["recommended"] == label
    with pytest.raises(InputError, match="not a comparison's folder"):
        mia_eval.compare([tmp_path / "run-0", tmp_path / "run-1"], tmp_path)


def test_the_paired_test_is_exact_and_holm_is_holms():
    before = np.arange(8.0)
    assert lower_p_value(before - np.array([1] * 7 + [-1]), before) == pytest.approx(9 / 256, abs=0.006)
    assert lower_p_value(before, before) == 1
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
