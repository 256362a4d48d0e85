import pytest
import torch

import mia_eval
from tests.helpers import REFERENCE, audit, failed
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
