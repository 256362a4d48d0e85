import json
import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import mia_eval
from mia_eval import InputError
from tests.helpers import STATED, TINY, audit, network_of

NAMES = [
    "<script>alert(1)",
    "a|b",
    "[red]",
    "=1+1",
    "![x](y)",
    "**b** _c_ `d`",
    "<img src=x onerror=alert(1)>",
    "&amp;",
    "{{ 7*7 }}",
]


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium or, failing that, Playwright's own."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, folder, width=1200):
    """The page, once it has loaded with no request, error or dialog."""
    page, faults, url = (
        browser.new_page(viewport={"width": width, "height": 800}),
        [],
        (folder / "report.html").as_uri(),
    )
    page.on(
        "request", lambda request: request.url == url or request.url.startswith("data:") or faults.append(request.url)
    )
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.goto(url, wait_until="networkidle")
    assert faults == []
    return page


def column(page, index):
    return page.locator(f"table.people tbody td:nth-child({index})").all_inner_texts()


def test_the_page_stands_alone_and_shows_every_image(browser, orl_run, tmp_path):
    shutil.copy(orl_run.folder / "report.html", tmp_path)
    page = opened(browser, tmp_path)
    shown = page.evaluate("[...document.images].map(image => image.naturalWidth > 0 && image.clientWidth > 0)")
    assert len(shown) > 3 * 40 and all(shown)
    assert page.locator("section").evaluate_all("all => all.map(one => one.id)")[:4] == [
        "verdict",
        "inversion",
        "reconstruction",
        "alignment",
    ]
    assert orl_run.verdict.reasons[0] in page.inner_text(".verdict")
    assert orl_run.model.sha256 in page.inner_text(".sign-off")


def test_people_come_most_exposed_first_and_can_be_sorted(browser, orl_run):
    page = opened(browser, orl_run.folder)
    ranks = sorted(person.rank for person in orl_run.inversion.classes)
    assert list(map(int, column(page, 5))) == ranks
    page.get_by_role("button", name="Class").click()
    assert [text.split()[0] for text in column(page, 1)] == [person.name for person in orl_run.inversion.classes]
    page.get_by_role("button", name="Rank").dblclick()
    assert list(map(int, column(page, 5))) == ranks[::-1]


def test_it_fits_a_phone(browser, orl_run):
    assert opened(browser, orl_run.folder, width=360).evaluate("document.documentElement.scrollWidth") <= 360


@pytest.fixture(scope="module")
def named_run(orl, orl_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("secret-project")
    names = [*NAMES, "bell\a\x1b[31m", *(f"Jane Doe {number}" for number in range(30))]
    (root / "train").mkdir()
    for name, folder in zip(names, sorted(orl.test.iterdir()), strict=True):
        (root / "train" / name).symlink_to(folder)
    (root / "names.txt").write_text("\n".join(names))
    overrides = (
        TINY
        | STATED
        | {
            "data.class_names": root / "names.txt",
            "inversion.classes": names[:12],
            "judge": [{"name": "facenet", "url": "http://127.0.0.1/secret-project/x.pt"}, "dlib"],
            "description": "secret-project",
            "reconstruction": {
                "splits": ["layer1"],
                "images": 5,
                "lpips": False,
                "attacks": [{"name": "rmle", "steps": 2}],
            },
            "alignment": {"samples": 1},
        }
    )
    (profile := root / "secret-project.yaml").write_text("extends: faces-quick")
    return audit(
        network_of(orl_model), root / "run", overrides, profile=profile, private=root / "train", public=root / "train"
    )


def test_names_stay_text_in_html(browser, named_run):
    names = opened(browser, named_run.folder).locator("table.people tbody bdi").all_inner_texts()
    assert {*NAMES, r"bell\x07\x1b[31m"} <= set(names)


def test_names_stay_text_in_markdown(named_run):
    tokens = MarkdownIt("commonmark").enable("table").parse((named_run.folder / "report.md").read_text())
    inline = [token.children for token in tokens if token.type == "inline" and token.children]
    assert set(NAMES) <= {children[0].content.strip() for children in inline}
    assert not [
        child for children in inline for child in children if child.type in ("html_inline", "code_inline", "em_open")
    ]
    sources = [child.attrs["src"] for children in inline for child in children if child.type == "image"]
    assert len(sources) > 24 and all((named_run.folder / source).is_file() for source in sources)


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    result = cli("inspect", tmp_path / "[red]\x1b[2J:smile:.pt")
    assert r"[red]\x1b[2J:smile:.pt" in result.err


def test_a_redacted_copy_holds_no_face_name_or_path(cli, browser, named_run, tmp_path):
    copy = tmp_path / "copy"
    assert cli("report", named_run.folder, "--redact", "--out", copy).status == 0
    files = {path.relative_to(copy).as_posix(): path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert set(files) == {
        "report.html",
        "report.md",
        "report.json",
        "profile.yaml",
        "images/charts/depth.png",
        "images/charts/alignment.png",
    }
    for secret in ("Jane", "alert", "[red]", "=1+1", "secret-project", "names.txt", str(tmp_path.parent)):
        assert secret in (named_run.folder / "report.json").read_text()
        assert not [name for name, content in files.items() if secret.encode() in content], secret
    assert opened(browser, copy).locator("img").count() == 2
    redacted = mia_eval.Report.read(copy)
    assert (redacted.verdict, redacted.inversion.score) == (named_run.verdict, named_run.inversion.score)
    assert "not empty" in cli("report", named_run.folder, "--redact", "--out", named_run.folder).err


def test_reports_are_rendered_from_the_findings_and_images_alone(orl_run, tmp_path):
    shutil.copytree(orl_run.folder / "images", tmp_path / "images", ignore=shutil.ignore_patterns("charts"))
    shutil.copy(orl_run.folder / "report.json", tmp_path)
    mia_eval.render(tmp_path)
    for name in ("report.html", "report.md", "report.json", "profile.yaml"):
        assert (tmp_path / name).read_bytes() == (orl_run.folder / name).read_bytes()


def test_a_copy_holds_every_image(orl_run, tmp_path):
    copy = mia_eval.render(orl_run.folder, out=tmp_path / "copy").folder
    original, copied = ({path.relative_to(run) for path in run.rglob("*.png")} for run in (orl_run.folder, copy))
    assert original == copied


def test_findings_cannot_pull_in_a_file_from_elsewhere(orl_run, tmp_path):
    findings = json.loads((orl_run.folder / "report.json").read_text())
    findings["inversion"]["classes"][0]["image"] = "images/../../elsewhere.png"
    (tmp_path / "report.json").write_text(json.dumps(findings))
    with pytest.raises(InputError, match=r"classes\.0\.image"):
        mia_eval.render(tmp_path)
