import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from pydantic import BaseModel

from mia_eval.contracts.discovery import entries
from mia_eval.engine.cast import Cast
from mia_eval.profile import schema
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import plugin_manager
from tests.helpers import TINY, audit

ROOT = Path(__file__).parents[1]


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_example_plugin_gets_its_row(orl, orl_model, tmp_path, monkeypatch):
    module = ModuleType("best_guess")
    monkeypatch.setitem(sys.modules, "best_guess", module)
    exec(example("plugins.md", "python"), vars(module))
    plugin_manager().register(module)
    try:
        report = audit(orl_model, tmp_path / "run", TINY | {"inversion.attacks": ["best-guess"]}, private=orl.test)
    finally:
        plugin_manager().unregister(module)
    assert [(attack.name, attack.queries) for attack in report.inversion.attacks] == [("best-guess", 6 * 50)]


def test_the_example_profile_is_valid(tmp_path):
    (tmp_path / "example.yaml").write_text(example("profiles.md", "yaml"))
    assert Cast.of(ProfileSource.read(tmp_path / "example.yaml").resolve()).inverters["ppa"].smoother.samples == 20


def test_every_profile_key_and_plugin_is_documented():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    sections = [one for one in vars(schema).values() if isinstance(one, type) and issubclass(one, BaseModel)]
    names = [key for section in sections for key in section.model_fields] + [entry.plugin.name for entry in entries()]
    assert [name for name in names if not re.search(rf"[`. ]{name}[`.:\n]", text)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
