"""The site: its folder, and its page in real Chromium."""

import re
import shlex
import shutil
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from lab import ROOT, TORCHREPRO, case_file, failed_ids, lacking, serve_folder
from torchrepro.cli.parser import parse_command
from torchrepro.model.record import PlannedJob
from torchrepro.util.errors import Conclusion

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 750}}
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
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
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
    assert page.locator("img, a[href^=javascript]").count() == 0
    assert page.evaluate("window.hacked") is None
    page.click("aside >> text=Report")
    expect(page.locator("details[open] .test > code")).to_have_text(test)
    page.click("details[open] >> text=history")
    expect(page.locator("aside .message")).to_have_text(HOSTILE)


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


def pages_of(site):
    """Each page by its name, once every link between them is seen to lead to a file."""
    pages = {str(path.relative_to(site)): path.read_text() for path in site.glob("nights/*/*.html")}
    for name, text in pages.items():
        for address in map(urlsplit, re.findall(r'<a href="([^"]*)"', text)):
            assert address.scheme or not address.path or ((site / name).parent / address.path).is_file(), address
    return pages


def with_log(run, text):
    run.log(0).parent.mkdir()
    run.log(0).write_text(text)
    return run


def test_from_a_test_to_its_report_log_and_culprit_and_back_to_a_command_that_runs(past, visit, site, sample):
    machine = past.machine
    machine.env["GITHUB_EVENT_NAME"] = "schedule"
    machine.configure(categories={"cpu": {"critical": ["test_autograd"]}})
    machine.test(sample.nights[-2], "--engine=host", "--build")
    (failure,) = failed_ids(machine.test(sample.nights[-1], "--engine=host", "--build", code=1))
    name, culprit = failure.rpartition("::")[2], sample.culprits[failure][:12]
    machine.run("bisect", "--good", sample.nights[-2], "--bad", sample.nights[-1], "--test", failure, "--engine=host")
    assert past.read()[name]["culprit"]["commit"] == sample.culprits[failure]
    shutil.rmtree(machine.home / "answers")
    machine.run("bisect")
    summary = Path(machine.inspect("report")["markdown"]).read_text()
    assert f"### Culprit: `{culprit}`" in summary
    assert "not been bisected" not in summary
    assert re.search(rf" repro \S+ --category cpu --test {failure}\n", summary)

    visit()
    with serve_folder(site.parents[1]) as server:
        for screen, start in {"desktop": (site / "index.html").as_uri(), "phone": f"{server}/team/history/"}.items():
            page = visit(start)
            page.set_viewport_size(SCREENS[screen])
            type_filter(page, name)
            expect(page.locator("#count")).to_have_text("1 test")
            cell(page, name, 0).click()
            expect(page.locator("aside .culprit")).to_contain_text(culprit)
            address = page.url
            page.click("aside a:text-is('Report')")
            expect(page.locator("h1")).to_have_text("Failed: 1 new failure, 1 culprit")
            expect(page.locator("details[open] .test > code")).to_be_in_viewport()
            page.click("details[open] a:text-is('log')")
            assert any(0 < mark.bounding_box()["y"] < 750 for mark in page.locator("#log mark").all())
            expect(page.locator("#log")).to_contain_text("AssertionError")
            assert page.evaluate("document.documentElement.scrollWidth") == SCREENS[screen]["width"]
            page.go_back()
            page.go_back()
            assert (page.url, page.input_value("#filter")) == (address, name)
            expect(page.locator("td.chosen")).to_be_in_viewport()
            page.click("aside button:text-is('Copy')")
            expect(page.locator("aside .copy button")).to_have_text("Copied")
            page.click("#filter")
            page.keyboard.press("Control+a")
            page.keyboard.press("Control+v")
            command = page.input_value("#filter")
            assert name in machine.call("sh", "-c", command, cwd=ROOT, code=1).output

            page.go_back()
            page.click("aside a:text-is('Bisection')")
            expect(page.locator(".finding:target")).to_contain_text(culprit)
            page.click(".crumbs a:has-text('Report of')")
            page.click("#new a:text-is('history')")
            expect(page.locator("aside h2")).to_have_text(failure)
            page.locator("th[scope=col] a").last.click()
            expect(page.locator("h1")).to_have_text("Passed")
            page.click("text=Newer")
            expect(page.locator("h1")).to_contain_text("Failed")
    pages_of(site)


def test_back_returns_to_the_cell_before_and_an_address_opens_any_test(past, visit):
    past.write(**{f"t{number:03}": "pp" for number in range(300)}, a="fp")
    page = visit()
    page.click(".name >> nth=0")
    expect(page.locator("aside b").first).to_have_text("failed")
    cell(page, "t001", 0).click()
    expect(page.locator("aside h2")).to_contain_text("t001")
    address = page.url
    page.go_back()
    expect(page.locator("aside h2")).to_have_text("test/test_x.py::T::a")
    page.go_back()
    expect(page.locator("aside")).to_be_hidden()
    visit(address.replace("t001", "t299"))
    expect(page.locator("tr:has(.chosen) .name")).to_contain_text("t299")
    visit(address.replace("night=2", "night=1"))
    expect(page.locator("#gone")).to_be_visible()


@pytest.mark.parametrize("screen", SCREENS)
def test_long_names_are_shown_whole(past, visit, screen):
    stem = "test_comprehensive_nn_functional_binary_cross_entropy_with_logits_cpu_"
    past.write(**{stem + dtype: "pf" for dtype in ("float16", "float32", "float64", "bfloat16", "int32", "int64")})
    page = visit()
    page.set_viewport_size(SCREENS[screen])
    is_whole = """(name) => {
        const text = new Range(), box = name.closest("th").getBoundingClientRect();
        text.selectNodeContents(name);
        const { right, bottom } = text.getBoundingClientRect();
        const isShown = (part) => part.checkVisibility() && part.scrollWidth <= part.clientWidth;
        return right <= box.right && bottom <= box.bottom && [...name.children].every(isShown);
    }"""
    assert [name.evaluate(is_whole) for name in page.locator(".name").all()] == [True] * 6


def test_a_lost_job_and_a_failed_build_say_what_happened(past, visit, site):
    planned = (PlannedJob("cpu"), PlannedJob("sgpu"))
    past.run(0, {"a": "passed"}, planned_jobs=planned)
    past.run(0, {"g": "passed"}, category="sgpu", planned_jobs=planned)
    past.run(1, {"a": "passed"}, planned_jobs=planned)
    reason = "compile failed:\nadd.cpp:3: error: no such operator"
    build = past.run(2, {}, category="build", planned_jobs=planned, conclusion=Conclusion.FAILURE, reason=reason)
    build.record.steps = [replace(build.record.steps[0], name="compile", kind="compile", outcome="failed")]
    with_log(build, "ninja: build stopped").save()
    past.read()
    assert [night["conclusions"].get("sgpu") for night in past.found["nights"]] == ["success", "error", "skipped"]
    assert "no such operator" in past.done.stderr
    page = visit()
    assert page.locator("td.lost").count() == 3
    cell(page, "g", 1).click()
    expect(page.locator("aside")).to_contain_text("This job was planned, and left no record.")
    page.click("aside a:text-is('Report')")
    expect(page.locator("h1")).to_have_text("Infrastructure error")
    page.go_back()
    cell(page, "g", 0).click()
    expect(page.locator("aside")).to_contain_text("error: no such operator")
    page.click("text=Log of compile")
    expect(page.locator("#log")).to_have_text("ninja: build stopped")
    pages_of(site)


def test_a_failure_just_before_a_cancel_is_shown(past, site, upstream):
    body = "def test_a(self): self.fail('early')\n@classmethod\n"
    body += "def tearDownClass(cls):\n    print('hanging', flush=True); time.sleep(100)"
    machine, sha = past.machine, upstream.commit({"test/test_stuck.py": case_file(body)})
    machine.upstream = upstream.path
    machine.configure(categories={"cpu": {"critical": ["test_stuck"]}})
    machine.run("build", "--engine=host", "--sha", sha)
    with machine.started(
        *TORCHREPRO, "test", "--category=cpu", "--engine=host", "--sha", sha, *machine.options
    ) as test:
        machine.wait_for_log(b"hanging\n")
        test.send_signal(signal.SIGINT)
        test.wait()
    assert past.rows("--output", site) == {"test_a": "f"}
    summary = Path(machine.inspect("report", code=None)["markdown"]).read_text()
    assert "| cancelled | 0 passed, 1 failed" in summary
    (report,) = (text for name, text in pages_of(site).items() if name.endswith("report.html"))
    assert all("Failed before the job was cut off" in text for text in (summary, report))


def test_only_nights_that_changed_are_written_again_and_no_link_outlives_its_log(past, site):
    def written():
        past.read("--output", site)
        return past.done.stderr.count("Writing the report")

    runs = [with_log(run, "It broke") for run in past.write(a="pfff")]
    assert (written(), written()) == (4, 0)
    assert sum("/log-" in name for name in pages_of(site)) == 3
    shutil.rmtree(runs[1].path / "logs")
    (site / f"nights/{runs[0].record.id}/report.html").unlink()
    assert written() == 2
    assert sum("/log-" in name for name in pages_of(site)) == 2

    past.answer(runs[3], {"a": ("culprit", "c1" * 20)}, since=runs[2])
    assert written() == 2
    assert ["c1c1c1" in pages_of(site)[f"nights/{run.record.id}/report.html"] for run in runs] == [0, 0, 1, 1]
    later = past.run(4, {"a": "failed"})
    past.answer(later, {"a": ("culprit", "c1" * 20)}, since=runs[2])
    assert written() == 2  # The night before it gains a link.


def test_a_users_files_among_the_nights_stay(past, site):
    old, new = (site / "nights" / run.record.id for run in past.write(a="pf"))
    past.read("--output", site)
    theirs = [old / "notes.txt", old / "log-mine.html", old / "copy.html", site / f"history-data/{'0' * 20}.js"]
    for file in theirs:
        file.write_text((old / "report.html").read_text() if file.stem == "copy" else "mine")
    past.read("--output", site, "--nights=1")
    assert sorted(old.iterdir()) == sorted(theirs[:3])
    assert theirs[3].exists()
    (new / "report.html").write_text("mine")
    assert "was not written by" in past.machine.run("history", "--output", site, code=2).stderr
    assert (new / "report.html").read_text() == "mine"


def test_a_secret_that_an_earlier_release_stored_is_not_published(past, site):
    (run,) = past.write(a="f")
    command = "podman run --env HF_TOKEN=hf_private https://me:private@127.0.0.1/x"
    run.record.steps = [replace(run.record.steps[0], env={"HF_TOKEN": "hf_private"}, command=command)]
    with_log(run, "The token is hf_private").save()
    past.read("--output", site)
    pages = pages_of(site)
    assert len(pages) == 2
    assert not any("private" in text for text in pages.values())
