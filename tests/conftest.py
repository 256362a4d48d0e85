import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from timm.models.resnet import BasicBlock, ResNet

import mia_eval
from mia_eval.cli import main
from mia_eval.data.orl import write_orl
from mia_eval.sdk import Host, ImageSet, Judge, JudgePlugin, Weights, hookimpl, plugin_manager, tensors_sha256
from mia_eval.target import detection
from mia_eval.training.job import examples_of
from mia_eval.training.loop import Recipe, fit
from mia_eval_builtin.judges.dlib_network import DlibNetwork
from tests.helpers import CPU, audit, wrapped

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one worker, so that it is made once."""
    for item in items:
        if shared := [
            name for name in ("lfw_model", "orl_run", "desk", "swept", "model", "faces") if name in item.fixturenames
        ]:
            item.add_marker(pytest.mark.xdist_group(shared[0]))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIA_EVAL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def _dlib_remembers():
    """Dozens of audits show the same photographs to the same judge, which would take a fifth of the suite's time."""
    real, seen = DlibNetwork.forward, {}

    def forward(network, images):
        key = tensors_sha256({"images": images, "weights": next(iter(network.state_dict().values()))})
        if key not in seen:
            seen[key] = real(network, images)
        return seen[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DlibNetwork, "forward", forward)
        yield


@pytest.fixture(scope="session")
def lfw():
    path = Path(os.environ.get("MIA_EVAL_TEST_DATA", Path(__file__).parents[2] / "shared")) / "data" / "lfw-112.zip"
    if not path.is_file():
        pytest.skip("needs data/lfw-112.zip in MIA_EVAL_TEST_DATA")
    return SimpleNamespace(train=path / "private/train", test=path / "private/test", public=path / "public")


@pytest.fixture(scope="session")
def lfw_model(lfw, tmp_path_factory):
    """The standard recipe for half its epochs, on a ResNet that costs a third as much and leaks as much."""
    path, images = tmp_path_factory.mktemp("lfw") / "model.pt", ImageSet.open(lfw.train, labelled=True)
    torch.manual_seed(0)
    slim = wrapped(ResNet(BasicBlock, (1, 1, 1, 1), 100, channels=(32, 64, 128, 256), zero_init_last=False))
    fit(slim, examples_of(images.photos, list(images.classes), slim.preprocessing), Recipe(epochs=20), Host(CPU))
    torch.save(slim.network, path)
    return path


@pytest.fixture(scope="session")
def orl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orl")
    write_orl(folder)
    return SimpleNamespace(train=folder / "train", test=folder / "test")


@pytest.fixture(scope="session")
def orl_model(orl, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "model0" / "orl.pt"  # one for all workers
    with FileLock(path.parent.with_suffix(".lock")):
        if not path.exists():
            mia_eval.train(orl.train, path, holdout=orl.test, set={"epochs": 25})
    return path


@pytest.fixture(scope="session")
def tiny_model(orl, tmp_path_factory):
    """For tests that need a trained model, but not a leaking one."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.pt"
    mia_eval.train(orl.train, path, arch="test_resnet", size=32, set={"epochs": 25, "batch": 32})
    return path


@pytest.fixture(scope="session")
def orl_run(orl, orl_model, tmp_path_factory):
    """A small audit with all three sections."""
    overrides = {
        "inversion.attacks.posterior.steps": 80,
        "inversion.attacks.look-alike.pool": 1000,
        "reconstruction.splits": ["layer3", "layer1"],
        "reconstruction.images": 12,
        "reconstruction.lpips": False,
        "reconstruction.attacks": [{"name": "glass", "steps": 80, "pixel_steps": 60}, {"name": "rmle", "steps": 120}],
        "alignment.samples": 4,
        "framing": "fixed",
    }
    return audit(orl_model, tmp_path_factory.mktemp("run"), overrides, private=orl.train, holdout=orl.test)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def register():
    """Adds plugin classes for one test."""
    added = []

    def add(*classes):
        class Package:
            @hookimpl
            def mia_eval_plugins(self):
                return classes

        added.append(plugin_manager().register(Package(), f"test-package-{len(added)}"))

    yield add
    for name in added:
        plugin_manager().unregister(name=name)


@pytest.fixture
def small_sizes(monkeypatch):
    """The search for a model's preprocessing stops at 112 pixels. The larger sizes take nine tenths of its time."""
    monkeypatch.setattr(detection, "SIZES", tuple(size for size in detection.SIZES if size <= 112))


@pytest.fixture
def pixel_judge(register):
    """A judge that costs nothing, named `pixels`."""

    class Pixels(JudgePlugin):
        name = "pixels"

        def load(self, context):
            return Judge(lambda images: images.flatten(1), 16, Weights("none", "none", ""))

    register(Pixels)


@pytest.fixture
def server(tmp_path):
    """Serves a folder on the loopback address, and counts the requests."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

        def copyfile(self, source, destination):
            data = source.read()
            destination.write(data[:100] if "torn" in self.path else data)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{running.server_port}", requests=requests)
        running.shutdown()
