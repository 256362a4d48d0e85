import re
import shutil
from unittest.mock import Mock

import pytest
from pydantic import BaseModel

import mia_eval
from mia_eval.contracts.discovery import entries
from mia_eval.engine.cast import Cast
from mia_eval.profile import schema
from mia_eval.profile.loading import ProfileSource
from mia_eval.support.rehearsal import rehearsal
from tests.helpers import REFERENCE, ROOT, commands
from tools.reference import PAGE, reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = ("plugins.md", "measurements.md")  # in test_plugins.py, and too long for a test


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def desk(orl, tmp_path_factory):
    """The files that the pages' commands name."""
    folder = tmp_path_factory.mktemp("desk")
    for number, person in enumerate(sorted(orl.train.iterdir())[:9]):
        shutil.copytree(person, folder / ("train" if number < 6 else "public") / person.name)
        if number < 6:
            shutil.copytree(orl.test / person.name, folder / "test" / person.name)
    mia_eval.train(folder / "train", folder / "model.pt", size=32, set={"epochs": 8, "batch": 16})
    shutil.copy(folder / "model.pt", folder / "mymodel.pt")
    shutil.copy(REFERENCE / "stylegan2-32.pkl", folder / "ffhq.pkl")
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page.name not in ELSEWHERE], ids=lambda page: page.name
)
def test_a_pages_commands_run(page, desk, cli, monkeypatch):
    """As rehearsals, which cut every long loop short. Only the hub may be reached."""
    monkeypatch.chdir(desk)
    monkeypatch.setattr("urllib.request.urlopen", Mock(side_effect=OSError("no network")))
    monkeypatch.setattr("mia_eval.support.rehearsal._ENOUGH_SECONDS", 0)
    for program, *arguments in commands(page):
        if program == "mia-eval":
            with rehearsal():
                result = cli(*arguments)
            assert result.status in ((0, 1) if "--fail-on" in arguments else (0,)), result.err


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run: python -m tools.reference"


def test_the_example_profile_is_valid(tmp_path):
    (tmp_path / "example.yaml").write_text(example("profiles.md", "yaml"))
    assert Cast.of(ProfileSource.read(tmp_path / "example.yaml").resolve()).inverters["ppa"].smoother.samples == 20


def test_every_profile_key_and_plugin_is_documented():
    text = "".join(page.read_text() for page in PAGES if page != PAGE)
    sections = [one for one in vars(schema).values() if isinstance(one, type) and issubclass(one, BaseModel)]
    names = [key for section in sections for key in section.model_fields] + [entry.plugin.name for entry in entries()]
    assert [name for name in names if not re.search(rf"[`. ]{name}[`.:\n]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
