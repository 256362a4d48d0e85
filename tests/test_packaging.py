import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, small_network

PLACES = {
    "mia_eval": "mia_eval",
    "plugins/mia_eval_builtin": "mia_eval_builtin",
    "profiles": "mia_eval_profiles",
    "reports": "mia_eval_reports",
}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_each_kind_of_install_audits_from_outside_the_checkout(tmp_path, way):
    source, home, elsewhere = tmp_path / "source", tmp_path / "venv", tmp_path / "elsewhere"
    for folder in PLACES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    expected = [
        Path(package, file.relative_to(source / folder))
        for folder, package in PLACES.items()
        for file in (source / folder).rglob("*.*")
    ]

    # The new environment sees this one's libraries, but not its editable mia-eval, which hangs on a .pth file.
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, wanted = home / "bin" / "python", ["--editable", source]
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
        wanted = list((source / "dist").glob("*.whl"))
    elif way == "git":
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --message=test"):
            run("git", *command.split(), cwd=source)
        wanted = [f"git+{source.as_uri()}"]
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", *wanted
    )
    if way != "editable":
        assert [file for file in expected if not (site / file).is_file()] == []
        shutil.rmtree(source)

    elsewhere.mkdir()
    torch.save(small_network(), elsewhere / "model.pt")
    clean = {"cwd": elsewhere, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert str(tmp_path) in run(python, "-c", "import mia_eval_profiles as one; print(one.__file__)", **clean)
    small = ("inversion=null", "reconstruction=null", "alignment.samples=2")
    run(home / "bin" / "mia-eval", "audit", "model.pt", *(f"--set={one}" for one in small), **clean)
    assert (elsewhere / "runs" / "model-faces-quick" / "report.html").is_file()
