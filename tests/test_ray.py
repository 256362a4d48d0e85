"""On a real Ray cluster that the audit starts on this machine, with a worker a core."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import ray
import torch

from mia_eval.engine.executors import _OnRay, executor
from mia_eval.sdk import Host, ImageSet, Smoother
from tests.helpers import CPU, audit, random_images, save_images, small_network

OVERRIDES = {
    "model.size": 32,
    "model.mean": 0.5,
    "model.std": 0.5,
    "judge": "pixels",
    "framing": "fixed",
    "reconstruction": {
        "splits": ["4"],
        "images": 4,
        "lpips": False,
        "attacks": [{"name": "rmle", "steps": 3, "restraint": 1}],
    },
    "alignment": None,
    "precision": "float32",
    "prior": {"name": "linear", "directions": 20},
    "inversion.attacks": [
        {"name": "ppa", "pool": 20, "candidates": 2, "steps": 2, "smoother": {"name": "tripwire", "samples": 100}},
        {"name": "look-alike", "pool": 20, "top": 3, "milestones": 1},
    ],
}


def findings(report):
    stored = json.loads((report.folder / "report.json").read_text())
    for attack in (*stored["inversion"]["attacks"], *stored["reconstruction"]["splits"][0]["attacks"]):
        attack["seconds"] = 0
    pictures = {path.relative_to(report.folder): path.read_bytes() for path in report.folder.glob("images/**/*.png")}
    return stored["inversion"], stored["reconstruction"], pictures


def tripwire(driver, marks):
    class Tripwire(Smoother):
        name = "tripwire"

        def neighbours(self, images, rng):
            if os.getpid() != driver:
                (marks / str(os.getpid())).touch()
                with suppress(FileExistsError):
                    (marks / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return images + 0.01 * rng.normal(1, 1, 1)

    return Tripwire


def test_two_workers_give_the_local_findings_though_one_is_killed(orl, register, pixel_judge, tmp_path, monkeypatch):
    marks, sent, places = tmp_path / "workers", [], set()
    marks.mkdir()

    register(tripwire(os.getpid(), marks))
    images = {"private": orl.test, "public": save_images(tmp_path / "public", random_images(20, 32))}
    threads, dumps = torch.get_num_threads(), ray.cloudpickle.dumps
    torch.set_num_threads(1)  # as a worker has
    local = audit(small_network(40), tmp_path / "local", OVERRIDES, **images)
    torch.set_num_threads(threads)

    def watched(executor, ground, job, *others, perform=_OnRay.perform):
        sent.append(dumps(job))
        node = ray._private.worker._global_node
        places.add((node.node_ip_address, "dashboard" in node.all_processes))
        return perform(executor, ground, job, *others)

    monkeypatch.setattr(_OnRay, "perform", watched)
    monkeypatch.setattr(ray, "put", lambda value, put=ray.put: (sent.append(dumps(value)), put(value))[1])
    spread = audit(small_network(40), tmp_path / "spread", OVERRIDES, **images, ray="local")
    assert places == {("127.0.0.1", False)}, "it listens on the loopback alone, and starts no dashboard"
    assert findings(spread) == findings(local)
    assert len(list(marks.iterdir())) >= 3 and (marks / "killed").exists()
    payload = b"".join(sent)
    assert next(images["public"].iterdir()).read_bytes() in payload, "no file system is shared"
    assert str(orl.test).encode() not in payload
    assert not any(photo.read()[-200:] in payload for photo in ImageSet.open(orl.test, labelled=True).photos)


def test_a_cluster_is_joined_by_its_address_and_ctrl_c_frees_it(orl_model, tmp_path):
    command = [sys.executable, "-m", "mia_eval", "audit", orl_model, "--out", tmp_path, "--offline", "--device", "cpu"]
    sets = ["reconstruction=null", "alignment=null", "framing=fixed", "inversion.classes=2"]
    command += [f"--set={one}" for one in (*sets, "inversion.attacks=[{name: posterior, steps: 1000000}]")]
    loopback = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    def is_busy():
        return ray.available_resources().get("CPU", 0) < ray.cluster_resources()["CPU"]

    with executor("local", Host(CPU)):
        address = ray.get_runtime_context().gcs_address
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
        driver = subprocess.Popen([*command, "--ray", address], env=loopback, stderr=subprocess.PIPE, text=True)
        signal.signal(signal.SIGINT, before)
        try:
            wait_until(
                lambda: driver.poll() is not None or (len(list(tmp_path.glob("units/*.safetensors"))) and is_busy())
            )
            driver.send_signal(signal.SIGINT)
            errors = driver.communicate(timeout=60)[1]
        finally:
            driver.kill()
        assert driver.returncode == 130 and "Traceback" not in errors, errors
        wait_until(lambda: not is_busy())
