"""On a real Ray cluster that the audit starts on this machine, with a worker a core."""

import json
import os
import signal
from contextlib import suppress

import ray
import torch

from mia_eval.engine.executors import _OnRay
from mia_eval.sdk import ImageSet, Smoother
from tests.helpers import audit, random_images, save_images, small_network

OVERRIDES = {
    "model.size": 32,
    "model.mean": 0.5,
    "model.std": 0.5,
    "judge": "pixels",
    "framing": "fixed",
    "reconstruction": None,
    "alignment": None,
    "precision": "float32",
    "prior": {"name": "linear", "directions": 20},
    "inversion.attacks": [
        {"name": "ppa", "pool": 20, "candidates": 2, "steps": 2, "smoother": {"name": "tripwire", "samples": 100}},
        {"name": "look-alike", "pool": 20, "top": 3, "milestones": 1},
    ],
}


def findings(report):
    stored = json.loads((report.folder / "report.json").read_text())["inversion"]
    for attack in stored["attacks"]:
        attack["seconds"], attack["images"] = 0, [(report.folder / name).read_bytes() for name in attack["images"]]
    return stored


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
