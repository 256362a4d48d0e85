import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLACES = {
    "mia_eval": "mia_eval",
    "plugins/mia_eval_builtin": "mia_eval_builtin",
    "profiles": "mia_eval_profiles",
    "reports": "mia_eval_reports",
}


def test_the_wheel_holds_everything_and_audits_on_its_own(orl_model, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in PLACES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{package}/{file.relative_to(source / folder).as_posix()}"
        for folder, package in PLACES.items()
        for file in (source / folder).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert expected <= set(wheel.namelist())
        wheel.extractall(site)

    program = f"""
import mia_eval, mia_eval_builtin, mia_eval_profiles, mia_eval_reports
for module in (mia_eval, mia_eval_builtin, mia_eval_profiles, mia_eval_reports):
    assert {str(site)!r} in module.__file__
mia_eval.audit({str(orl_model)!r}, set={{"inversion": None, "reconstruction": None, "alignment.samples": 2}})
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert (tmp_path / "runs" / "orl-faces-quick" / "report.html").is_file()
