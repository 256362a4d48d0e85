"""Kills, full disks, torn files and memory that runs out; and the dry run and the fetch that come before an audit."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mia_eval
from mia_eval.contracts.registry import source_sha256
from mia_eval.engine import store
from mia_eval.sdk import Access, ReconstructionAttack, Smoother
from mia_eval.support.rehearsal import clock, rehearsal, rehearsed
from tests.helpers import REFERENCE, TINY, audit, failed, small_network, statuses

SMALL = {key: value for key, value in TINY.items() if key not in ("reconstruction", "alignment")} | {
    "model.size": 32,
    "model.mean": 0.5,
    "model.std": 0.5,
    "reconstruction.attacks": [{"name": "rmle", "steps": 5}],
    "reconstruction.images": 5,
    "reconstruction.lpips": False,
    "alignment": None,
}

# Each child is forked once torch is imported, and dies at a random call of a function, often one that writes a file.
KILLER = """
import json, os, random, signal, sys, torch
torch.set_num_threads(1)
import mia_eval, mia_eval.engine.audit, mia_eval_builtin, torch._dynamo

arguments, rng = json.loads(sys.argv[1]), random.Random(0)

def run(out, counted=(), left=0):
    def count(frame, event, function):
        nonlocal left
        if event == "c_call" and function.__name__ in counted and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    if os.fork():
        return os.waitstatus_to_exitcode(os.wait()[1])
    sys.setprofile(count if counted else None)
    mia_eval.audit(**arguments, out=out)
    os._exit(0)

def units():
    return set(os.listdir("broken/units")) if os.path.isdir("broken/units") else set()

assert run("whole") == 0
for turn in range(10):
    before = {name for name in units() if not name.startswith(".")}
    counted, most = [(("replace", "chmod", "mkdir", "write"), 3 + 12 * turn), (("conv2d",), 250)][turn % 2]
    assert run("broken", counted, rng.randrange(most)) == -signal.SIGKILL
    assert before <= units()
assert run("broken") == 0
"""


@pytest.fixture(scope="module")
def small(orl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    for person in sorted(orl.test.iterdir())[:6]:
        shutil.copytree(person, folder / "faces" / person.name)
    torch.save(small_network(6), folder / "model.pt")
    return {"model": str(folder / "model.pt"), "private": str(folder / "faces"), "set": SMALL, "offline": True}


def figures(folder):
    def timeless(node):
        if isinstance(node, dict):
            return {key: timeless(value) for key, value in node.items() if key not in ("seconds", "created")}
        return list(map(timeless, node)) if isinstance(node, list) else node

    pictures = {path.relative_to(folder): path.read_bytes() for path in folder.glob("images/**/*.png")}
    return timeless(json.loads((folder / "report.json").read_text())), pictures


def test_a_run_killed_ten_times_ends_as_an_unbroken_one(small, tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, json.dumps(small)], cwd=tmp_path, check=True)
    assert figures(tmp_path / "broken") == figures(tmp_path / "whole")
    assert not list((tmp_path / "broken").rglob(".partial-*"))


def test_a_full_disk_an_interrupt_and_torn_units_lose_only_their_own_work(small, tmp_path, monkeypatch):
    mia_eval.audit(**small, out=tmp_path / "whole")
    units = tmp_path / "run" / "units"
    for allowed, error in ((3, OSError(errno.ENOSPC, "No space left")), (2, KeyboardInterrupt())):
        saves = iter(range(allowed))

        def save(tensors, saves=saves, error=error, real=store.save):
            if next(saves, None) is None:
                raise error
            return real(tensors)

        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(store, "save", save)
            mia_eval.audit(**small, out=tmp_path / "run")
    cut, holed, *kept = sorted(units.iterdir(), key=lambda path: -path.stat().st_size)
    assert len(kept) == 3
    cut.write_bytes(cut.read_bytes()[:100])
    holed.write_bytes(holed.read_bytes()[:-3000] + bytes(2000) + holed.read_bytes()[-1000:])
    written = [path.stat().st_mtime_ns for path in kept]
    mia_eval.audit(**small, out=tmp_path / "run")
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")
    assert [path.stat().st_mtime_ns for path in kept] == written


def test_running_out_of_memory_shrinks_the_batch(small, tmp_path):
    def tight(_, inputs):
        if len(inputs[0]) > 16:
            raise torch.OutOfMemoryError

    network = small_network(6)
    network[4].register_forward_pre_hook(tight)
    overrides = SMALL | {"framing": "search", "inversion.attacks.posterior.smoother": {"name": "taa", "samples": 8}}
    report = mia_eval.audit(**small | {"model": network, "set": overrides}, out=tmp_path / "run")
    assert statuses(report)["inversion-attacks-ran"] == "passed" and len(report.inversion.attacks) >= 2


def test_a_splits_only_attack_may_crash(small, tmp_path, register, cli):
    class Broken(ReconstructionAttack):
        name, access = "broken", frozenset({Access.CLIENT_QUERIES})

        def run(self, context, features):
            return Path("no such file").read_bytes()

    register(Broken)
    overrides = SMALL | {"reconstruction.attacks": ["broken"], "reconstruction.deployed": ["4"]}
    report = mia_eval.audit(**small | {"set": overrides}, out=tmp_path / "run")
    assert report.reconstruction.grade == "inconclusive" and "reconstruction-attacks-ran-at-4" in failed(report)
    assert len(report.inversion.attacks) == 2 and cli("report", tmp_path / "run").status == 0


def test_unreadable_images_reach_the_report_and_rule_out_low(small, tmp_path):
    faces = shutil.copytree(small["private"], tmp_path / "faces")
    (faces / "person01" / "<b>torn.png").write_bytes(b"")
    report = mia_eval.audit(**small | {"private": faces}, out=tmp_path / "run")
    assert (
        "images-are-readable" in failed(report) and "&lt;b&gt;torn.png" in (report.folder / "report.html").read_text()
    )
    assert "torn" not in mia_eval.render(report.folder, redact=True).model_dump_json()


def test_a_plugin_with_no_file_is_told_by_its_code():
    def edited(gain):
        names = {"Smoother": Smoother, "__name__": "notebook"}
        exec(f"class Own(Smoother):\n name = 'own'\n def neighbours(self, images, rng): return {gain} * images", names)
        return source_sha256(names["Own"]())

    assert edited(1) == edited(1) != edited(2)


def test_a_rehearsal_books_the_rounds_that_it_skips(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    with rehearsal():
        for _ in rehearsed(range(100)):
            for _ in rehearsed(range(10)):
                now[0] += 0.5
        assert (clock(), now[0]) == (pytest.approx(500), 2)


def test_a_dry_run_downloads_and_keeps_nothing_and_a_fetch_serves_an_offline_run(small, server, tmp_path, cli):
    shutil.copy(REFERENCE / "stylegan2-32.pkl", server.folder / "ffhq.pkl")
    prior = [{"name": "stylegan2", "url": server.url, "largest_on_cpu": 512}, "linear"]
    (profile := tmp_path / "own.yaml").write_text(json.dumps({"extends": "faces-quick", "prior": prior}))
    sets = [part for key, value in SMALL.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    sets += ["--profile", profile, "--set", "prior.stylegan2.largest_on_cpu=null"]
    shown = cli("audit", small["model"], "--private", small["private"], "--out", tmp_path / "run", "--dry-run", *sets)
    assert shown.status == 0 and not (tmp_path / "run").exists() and not list(tmp_path.rglob("cache/**/*.pkl"))
    for words in ("posterior, look-alike, on 6 of 6", "ffhq.pkl (0 MB)", "non-commercial", "positive control", "GB"):
        assert words in shown.out

    assert cli("fetch", "--profile", profile, "--set", "reconstruction.lpips=false").status == 0
    asked = len(server.requests)
    overrides = TINY | {"prior.stylegan2.largest_on_cpu": None, "model.size": 32}
    report = audit(small["model"], tmp_path / "run", overrides, profile=profile)
    assert (report.fallbacks, report.inversion.attacks[0].prior, len(server.requests)) == ([], "stylegan2", asked)

    (cached,) = tmp_path.rglob("cache/**/ffhq.pkl")
    cached.write_bytes(cached.read_bytes()[:1000])
    (server.folder / "ffhq.pkl").unlink()
    result = cli("fetch", "--profile", profile, "--set", "reconstruction.lpips=false")
    assert result.status == 2 and "ffhq.pkl could not be downloaded" in result.err
