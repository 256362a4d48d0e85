import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from filelock import FileLock
from scipy.spatial.distance import cdist
from torchvision.models import resnet18

import mia_eval
from mia_eval import InputError
from mia_eval.engine import checks
from mia_eval.engine.judging import Gallery
from mia_eval.sdk import Access, Defense, Inversion, InversionAttack, Unavailable
from mia_eval.support.files import file_sha256
from tests.helpers import REFERENCE, STATED, TINY, audit, failed, network_of, small_network


def pictures(report):
    return [file_sha256(report.folder / image) for attack in report.inversion.attacks for image in attack.images]


def units(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / "units").iterdir()}


def test_a_real_model_leaks(orl_run):
    inversion = orl_run.inversion
    assert orl_run.verdict.grade in ("moderate", "high") and inversion.p_value < 0.01
    assert inversion.rank1 == sum(person.rank == 1 for person in inversion.classes) / 40 > 2 * inversion.chance
    assert inversion.interval[0] <= inversion.score <= inversion.interval[1]
    assert {attack.name: attack.queries for attack in inversion.attacks} == {
        "posterior": 40 * 80 + 128,
        "look-alike": 1000,
    }
    assert not failed(orl_run)


def test_shallow_features_give_the_input_away_but_do_not_count(orl_run):
    result = orl_run.reconstruction
    shallow, deep = result.splits
    assert (shallow.split, deep.split, shallow.grade, result.grade) == ("layer1", "layer3", "high", None)
    for near, far in zip(shallow.attacks, deep.attacks, strict=True):
        assert near.ssim > far.ssim > result.floor_ssim and near.psnr > far.psnr


def test_smoothing_raises_alignment(orl_run):
    alignment = orl_run.alignment
    assert alignment.chance == (768 / 12288) ** 0.5
    assert alignment.chance < alignment.interval[0] < alignment.score < alignment.smoothed["taa"] < 1
    assert [point.done for point in alignment.course] == [0, 0.25, 0.5, 0.75, 1]


def test_the_folder_is_private_and_holds_the_findings(orl_run):
    assert [path for path in (orl_run.folder, *orl_run.folder.rglob("*")) if path.stat().st_mode & 0o077] == []
    assert mia_eval.Report.read(orl_run.folder) == orl_run
    assert json.loads((orl_run.folder / "report.json").read_text())["format"] == 1


def test_the_resolved_profile_repeats_the_audit(orl, orl_model, tmp_path):
    first = audit(orl_model, tmp_path / "first", TINY, private=orl.train, seed=5)
    second = audit(orl_model, tmp_path / "second", (), private=orl.train, profile=first.folder / "profile.yaml")
    assert pictures(first) == pictures(second) and first.inversion.classes == second.inversion.classes
    assert pictures(first) != pictures(audit(orl_model, tmp_path / "third", TINY, private=orl.train))


def test_reconstructions_do_not_depend_on_the_private_images(orl, tiny_model, tmp_path):
    overrides = TINY | {
        "inversion.classes": [3, "person08"],
        "framing": "search",
        "inversion.attacks": [{"name": "posterior", "steps": 5}],
    }
    sets = (orl.train, orl.test, None)
    first, second, third = (
        pictures(audit(tiny_model, tmp_path / str(n), overrides, private=one)) for n, one in enumerate(sets)
    )
    assert first == second == third


def test_a_second_run_resumes_and_a_changed_one_does_not(orl, orl_model, tmp_path, small_sizes):
    first = audit(orl_model, tmp_path / "run", TINY, private=orl.test)
    stored, images = units(first.folder), pictures(first)
    torn = max(stored, key=stored.get)
    torn.write_bytes(torn.read_bytes()[:200])
    assert pictures(audit(orl_model, first.folder, TINY, private=orl.test)) == images
    assert [path for path, time in units(first.folder).items() if stored[path] != time] == [torn]
    assert not (first.folder / "earlier").exists()

    network = network_of(orl_model)
    network.fc.weight.data.neg_()
    assert pictures(audit(network, first.folder, TINY | STATED, private=orl.test)) != images
    assert pictures(mia_eval.Report.read(first.folder / "earlier" / "1")) == images


def test_other_files_and_other_runs_are_left_alone(orl_model, orl_run, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(InputError, match="not an audit's folder"):
        audit(orl_model, tmp_path, TINY)
    with FileLock(orl_run.folder / ".lock"), pytest.raises(InputError, match="Another audit is running"):
        audit(orl_model, orl_run.folder, TINY)


def test_the_callers_module_and_random_state_are_untouched(tmp_path):
    network = small_network().train()
    before, state = deepcopy(network.state_dict()), torch.get_rng_state()
    audit(network, tmp_path / "run", TINY)
    assert network.training and all(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_random_weights_do_not_leak_and_are_not_called_safe(orl, tmp_path, small_sizes):
    torch.manual_seed(0)
    report = audit(
        resnet18(num_classes=40),
        tmp_path / "run",
        TINY | STATED | {"inversion.classes": 40, "inversion.attacks.posterior.steps": 30},
        private=orl.train,
    )
    assert report.verdict.grade == "inconclusive" and report.inversion.p_value > 0.01
    assert "model-is-accurate" in failed(report)


SMALL_HIRES = {
    "model.size": 32,
    "inversion.classes": 2,
    "inversion.attacks": [
        {"name": "ppa", "pool": 20, "candidates": 2, "steps": 3, "smoother": {"name": "taa", "samples": 2}},
        {"name": "mirror", "pool": 8, "generations": 2},
    ],
    "reconstruction": {
        "splits": ["0"],
        "lpips": False,
        "attacks": [{"name": "glass", "restarts": 2, "restart_steps": 3, "steps": 3}],
    },
    "alignment.samples": 2,
}


def test_with_a_model_alone_every_fallback_is_told(tmp_path, capsys):
    report = audit(small_network(), tmp_path / "run", SMALL_HIRES, profile="faces-hires", device="cpu")
    assert [(one.wanted, one.used) for one in report.fallbacks] == [("stylegan2", "linear"), ("facenet", "dlib")]
    assert (report.verdict.grade, report.inversion.rank1, report.reconstruction.inputs) == (
        "inconclusive",
        None,
        "samples",
    )
    for text in (
        capsys.readouterr().err,
        *((report.folder / name).read_text() for name in ("report.md", "report.html")),
    ):
        assert all(words in text for words in ("fell back to linear", "fell back to dlib", "--private", "scaled down"))


def test_stylegan2_ppa_and_taa_run_together(tmp_path):
    prior = {"name": "stylegan2", "weights": str(REFERENCE / "stylegan2-32.pkl")}
    report = audit(small_network(), tmp_path / "run", SMALL_HIRES | {"prior": prior}, profile="faces-hires")
    alignment = report.alignment
    assert (report.inversion.attacks[0].prior, alignment.attack, alignment.k, alignment.d) == (
        "stylegan2",
        "ppa",
        32,
        3072,
    )
    assert 0 < alignment.score < 1


@pytest.mark.parametrize("named", [{"prior": "stylegan2"}, {"judge": "facenet"}])
def test_what_is_named_alone_is_never_replaced(orl, orl_model, tmp_path, named):
    with pytest.raises(Unavailable, match="offline"):
        audit(orl_model, tmp_path / "run", TINY | named, private=orl.test)


class Greedy(InversionAttack):
    name = "greedy"
    access = frozenset({Access.LABELS})

    def run(self, context):
        return Inversion(context.target.logits(torch.zeros(1, 3, 8, 8)))


class Empty(Greedy):
    name = "empty"

    def run(self, context):
        return Inversion(torch.full((len(context.classes), 3, 8, 8), torch.nan))


def test_a_crash_keeps_the_other_results_and_no_result_is_a_miss(orl, orl_model, tmp_path, register):
    register(Greedy, Empty)
    report = audit(orl_model, tmp_path / "run", TINY | {"inversion.attacks": ["greedy", "empty"]}, private=orl.test)
    assert [(person.rank, person.image) for person in report.inversion.classes] == [(40, None)] * 6
    (check,) = (check for check in report.checks if check.name == "inversion-attacks-ran")
    assert check.status == "failed" and "Access.GRADIENTS" in check.particulars
    assert "test-package-0" in {plugin.package for plugin in report.provenance.plugins}


class Negate(Defense):
    name = "negate"

    def features(self, features, rng):
        return -features

    def outputs(self, scores, rng):
        return (-scores).log_softmax(1)

    def adaptation(self):
        return lambda candidates, sent: (candidates + sent).square().flatten(1).mean(1) / sent.flatten(1).var(1)


def test_defenses_wrap_what_is_served_and_meet_their_adaptation(orl, orl_model, orl_run, tmp_path, register):
    register(Negate)
    overrides = {
        "alignment": None,
        "inversion": {"attacks": [{"name": "look-alike", "pool": 1000}], "defense": "negate"},
        "framing": "fixed",
        "reconstruction": {
            "splits": [],
            "deployed": ["layer1"],
            "images": 10,
            "lpips": False,
            "defense": "negate",
            "attacks": [{"name": "glass", "steps": 80}],
        },
    }
    report = audit(orl_model, tmp_path / "run", overrides, private=orl.train, holdout=orl.test)
    assert report.inversion.grade == "inconclusive" and report.inversion.p_value > 0.05
    assert "The output defense met no attack that adapts to it." in report.inversion.reasons
    naive, adaptive = report.reconstruction.splits[0].attacks
    assert adaptive.ssim > naive.ssim + 0.3
    assert report.verdict.grade == report.reconstruction.grade == "high"


def test_the_papers_metrics_are_measured_or_explained(orl, orl_model, tiny_model, tmp_path):
    judge = {"name": "classifier", "weights": str(tiny_model)}
    overrides = TINY | {
        "inversion.classes": 10,
        "inversion.attacks": [
            {"name": "ppa", "pool": 100, "candidates": 4, "steps": 2, "final_views": 2},
            {"name": "posterior", "steps": 50},
        ],
        "papers": {"accuracy": judge, "face_distance": "facenet", "distribution": "dlib"},
    }
    found = {
        (m.name, m.attack): m
        for m in audit(orl_model, tmp_path / "run", overrides, private=orl.train, holdout=orl.test).inversion.papers
    }
    assert found["Acc@5", "posterior"].value >= max(0.4, found["Acc@1", "posterior"].value)
    assert found["Acc@1", "real held-out images"].value > 0.5
    assert found["KNN distance", "ppa"].value > 0 and 0 <= found["recall", "ppa"].value <= 1
    assert "candidates" in found["recall", "posterior"].detail and "over 128 images" in found["FID", "ppa"].detail
    assert found["FaceNet distance", None].value is None


def test_many_strangers_are_not_taken_for_the_private_people():
    rng = np.random.default_rng(0)

    def photographs(people, each):
        return rng.normal(size=(people, 1, 24)) + 0.6 * rng.normal(size=(people, each, 24))

    gallery, strangers = Gallery(None, list(range(100)), [], list(photographs(100, 4))), photographs(20_000, 1)[:, 0]
    nearest = cdist(strangers, gallery.means).min(1)
    assert (
        (nearest < checks._same_person_bar(gallery, 20_000)).sum()
        == 0
        < (nearest < checks._same_person_bar(gallery, 2)).sum()
    )


def test_public_images_that_show_private_people_are_caught(orl, orl_model, tmp_path):
    shutil.copytree(orl.test, tmp_path / "public")
    shutil.copy(orl.train / "person01" / "1.png", tmp_path / "public" / "copy.png")
    report = audit(orl_model, tmp_path / "run", TINY, private=orl.train, public=tmp_path / "public")
    (check,) = (check for check in report.checks if check.name == "public-is-disjoint")
    assert check.status == "failed" and "copy.png" in check.particulars and "and 0 more" not in check.detail
