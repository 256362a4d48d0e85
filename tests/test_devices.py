import pytest
import torch

import mia_eval
from tests.helpers import REFERENCE, audit, failed, small_network
from tests.test_catalogue import INVERTERS, SMALL, brief, named
from tests.test_stylegan2 import EXPECTED

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU"
)
DEVICE = "cuda" if torch.cuda.is_available() else "mps"


def test_alignment_on_a_gpu_matches_the_reference():
    prior = mia_eval.load_prior("stylegan2", weights=REFERENCE / "stylegan2-32.pkl", device=DEVICE)
    scores = mia_eval.alignment_score(prior.decode, EXPECTED["w"][:, 0].to(DEVICE), EXPECTED["cotangent"].to(DEVICE))
    torch.testing.assert_close(scores.cpu(), EXPECTED["alignment"], rtol=1e-4, atol=0)


def test_a_gpu_finds_what_the_cpu_does(orl, orl_model, tmp_path):
    overrides = {"reconstruction.splits": ["layer2"], "reconstruction.lpips": False, "framing": "fixed"}
    cpu, gpu = (audit(orl_model, tmp_path / one, overrides, private=orl.train, device=one) for one in ("cpu", DEVICE))
    assert cpu.inversion.interval[0] <= gpu.inversion.score <= cpu.inversion.interval[1] and not failed(gpu)
    assert gpu.alignment.score == pytest.approx(cpu.alignment.score, abs=0.02)
    likeness = [report.reconstruction.splits[0].attacks[0].ssim for report in (cpu, gpu)]
    assert likeness[1] == pytest.approx(likeness[0], abs=0.03)


@pytest.mark.parametrize("attack", INVERTERS, ids=named)
def test_every_inversion_attack_runs_on_a_gpu(attack, tmp_path):
    overrides = SMALL | {"precision": "auto", "inversion.attacks": [brief(attack)], "inversion.classes": "all"}
    assert any(audit(small_network(), tmp_path, overrides, device=DEVICE).inversion.attacks[0].images)


@pytest.mark.parametrize("defense", ["bido", "mid", "misalign", "negative-smoothing", "ssd"])
def test_a_defended_model_learns_on_a_gpu(defense, orl, tmp_path):
    card = mia_eval.train(orl.train, tmp_path / "model.pt", defense=defense, holdout=orl.test, device=DEVICE)
    assert card.accuracy > 0.5
