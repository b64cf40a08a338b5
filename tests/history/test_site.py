"""The site: its folder, and its page in real Chromium."""

import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from lab import TORCHREPRO, lacking, serve_folder
from torchrepro.cli.parser import parse_command

HOSTILE = '"></script><img src=http://127.0.0.1:9/x onerror="window.hacked=1"><!-- {{ script }} \'$(x)'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        lacking("chromium is not installed")
    hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    offline = ["--disable-background-networking", "--disable-quic", hosts]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@pytest.fixture
def site(tmp_path):
    return tmp_path / "pages/team/history"


@pytest.fixture
def visit(browser, past, site):
    """Fails if the page asks for anything outside its folder, or the browser complains of anything."""
    page = browser.new_page()
    page.requests, page.complaints = [], []
    page.on("request", lambda request: page.requests.append(request.url))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(error))

    def visit(address=None):
        page.goto(address or past.machine.inspect("history", "--output", site)["site"].replace("/", "file:///", 1))
        return page

    yield visit
    page.close()
    assert page.complaints == []
    assert [url for url in page.requests if "/team/history/" not in url] == []


def type_filter(page, text):
    page.click("#filter")
    page.keyboard.press("Control+a")
    page.keyboard.type(text)


def cell(page, test, column):
    """The newest night is column 0."""
    return page.locator("tbody tr", has=page.locator(f'.name[title$="::{test}"]')).locator("td").nth(column)


def test_a_cell_leads_to_its_own_failure_and_culprit(past, visit):
    statuses = [("failed", "An old one"), "passed", ("failed", "First"), ("failed", "Second"), ("failed", "Third")]
    runs = [
        past.run(n, {"a": status, "b": "passed"}, lambda _: {"details": "A frame"}) for n, status in enumerate(statuses)
    ]
    past.run(5, {"c": "passed"}, category="sgpu")
    past.answer(runs[4], {"a": ("culprit", "c1" * 20)}, since=runs[3], subject="Break it (#7)")
    page = visit()
    assert page.locator(".name").all_text_contents() == [f"test/test_x.py::T::{name}" for name in "abc"]
    assert page.locator("tbody tr:first-child td.blamed").count() == 2

    cell(page, "a", 2).click()
    expect(page.locator("aside .message")).to_have_text("Second")
    expect(page.locator("aside .details")).to_have_text("A frame")
    expect(page.locator("aside .culprit")).to_contain_text("Culprit: c1c1c1c1c1c1 Break it #7")
    assert page.get_attribute("aside .culprit a", "href") == "http://127.0.0.1:9/pull/7"
    _, *words = shlex.split(page.inner_text("aside .command"))
    arguments = parse_command(words, past.machine.path)[1]
    assert (arguments["run"], arguments["test"]) == (runs[3].record.id, ("test/test_x.py::T::a",))
    page.keyboard.press("ArrowRight")
    expect(page.locator("aside .message")).to_contain_text("First")
    assert page.locator("aside .culprit").count() == 0
    cell(page, "b", 0).click()
    expect(page.locator("aside")).to_contain_text("This job has no record on this night.")
    page.keyboard.press("Escape")
    expect(page.locator("aside")).to_be_hidden()

    type_filter(page, "#7")
    expect(page.locator("#count")).to_have_text("1 test")


def test_only_a_pass_is_green(past, visit):
    past.write(a="pkfs-", b="ppppp")
    page = visit()
    colours = r"(cells) => cells.map((cell) => getComputedStyle(cell).backgroundColor.match(/\d+/g).map(Number))"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        row = page.locator("tbody tr:first-child td").evaluate_all(colours)
        assert [green > max(red, blue) for red, green, blue in row] == [False, False, False, False, True]
        assert len(set(map(tuple, row))) == 5


def test_every_test_can_be_found_from_disk_and_from_a_server(past, visit, site):
    past.write(**{f"t{number:04}": "pp" for number in range(1500)}, broken="pf")
    page = visit()
    assert "t1499" not in (site / "index.html").read_text()
    assert (page.inner_text("#count"), len(page.requests)) == ("100 of 1,501 tests", 1)
    for shown in (200, 300):
        page.click("#more")
        expect(page.locator("#count")).to_have_text(f"{shown} of 1,501 tests")
    page.click("button[value=failing]")
    expect(page.locator(".name")).to_have_text(["test/test_x.py::T::broken"])
    page.click("button[value=all]")
    type_filter(page, "T1499 cpu")
    expect(page.locator(".name")).to_have_text(["test/test_x.py::T::t1499"])

    with serve_folder(site.parents[1]) as server:
        visit(f"{server}/team/history/#{page.url.partition('#')[2]}")
        expect(page.locator(".name")).to_have_text(["test/test_x.py::T::t1499"])

    shutil.rmtree(site / "history-data")
    type_filter(visit((site / "index.html").as_uri()), "t1499")
    expect(page.locator("#count")).to_contain_text("cannot be loaded")
    page.complaints = [text for text in page.complaints if "ERR_FILE_NOT_FOUND" not in str(text)]


def test_a_tests_text_stays_text(past, visit):
    run = past.run(0, {HOSTILE: ("failed", HOSTILE)}, reason=HOSTILE)
    test = run.record.failures[0].id
    answers = past.answers(run, {"a": ("suspect", "c1" * 20)}, subject=HOSTILE, link="javascript:window.hacked=1")
    answers.answers[0].finding.test = test
    past.answers = lambda _: answers
    past.answer(run)
    page = visit()
    page.click("tbody td")
    expect(page.locator("aside .message")).to_have_text(HOSTILE)
    expect(page.locator("aside .culprit")).to_contain_text(f"Suspect, not proved: c1c1c1c1c1c1 {HOSTILE}")
    assert page.text_content(".name") == shlex.split(page.inner_text("aside .command"))[-1] == test
    assert page.locator("img, a").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_site_with_no_night_says_so(visit):
    assert visit().inner_text("#span") == "There is no night yet."


def test_only_its_own_files_are_replaced(past, site):
    past.write(a="f")
    theirs = [site / "CNAME", site / "history-data/mine.js"]
    theirs[1].parent.mkdir(parents=True)
    for file in theirs:
        file.write_text("mine")
    past.read("--output", site)
    first = set(site.rglob("*.js"))
    past.run(1, {"a": "passed"})
    past.read("--output", site, "--nights=1")
    assert first & set(site.rglob("*.js")) == {theirs[1]}
    assert [file.read_text() for file in theirs] == ["mine", "mine"]

    (site / "index.html").write_text("mine")
    refusals = {site: "was not written by", theirs[0]: "is not a folder", theirs[0] / "below": "is not a folder"}
    for folder, cause in refusals.items():
        assert cause in past.machine.call(*TORCHREPRO, "history", "--output", folder, code=2).stderr
    assert (site / "index.html").read_text() == theirs[0].read_text() == "mine"
