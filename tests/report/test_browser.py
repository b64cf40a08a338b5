"""The page, in real Chromium."""

import shutil
from typing import get_args

import msgspec
import pytest
from playwright.sync_api import sync_playwright

from answers import CULPRIT
from lab import lacking
from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.metric import Metric, MetricChange, MetricStep, Samples
from torchrepro.answers.packages import CulpritPackage
from torchrepro.answers.stored import Blame, NightAnswer
from torchrepro.answers.verdicts import Verdict
from torchrepro.model.usage import Usage, UsageSample, write_usage
from torchrepro.report.digest import BlamedCommit, BrokenTest, Digest, OpenFailures
from torchrepro.report.files import write_report
from torchrepro.report.model import Report
from torchrepro.upstream.mirror import CommitInfo


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        lacking("chromium is not installed")
    offline = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@pytest.fixture
def visit(browser, tmp_path):
    """Fails if the page asks for anything, or the browser complains of anything."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))

    def visit(report):
        page.goto(write_report(report, tmp_path / "out")["html"].as_uri())
        return page

    yield visit
    page.close()
    assert events == []


def test_output_stays_text_and_the_filter_works(visit, hostile_report):
    page = visit(hostile_report)
    assert page.inner_text("h1") == "Failed: 1 new failure"
    assert page.locator("h2").all_inner_texts()[:2] == ["New failures 1", "Still failing 1"]
    assert page.locator("#new .history i").all_inner_texts() == ["✓", "✕", "✕"]
    assert page.locator("img, a[href^=javascript]").count() == 0
    assert page.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    page.click("#new summary")
    assert page.inner_text("#new pre").startswith('At "></pre></script><img src=')
    assert "|  end" in page.inner_text("#new pre")
    assert page.inner_text(".command pre").startswith("paste ")
    first, second = (bar.bounding_box() for bar in page.locator("rect").all())
    assert second["x"] == pytest.approx(first["x"] + first["width"], abs=1)

    page.click("#filter")
    page.keyboard.type("T::OLD known")
    assert page.locator("h2:visible").all_inner_texts() == ["Still failing 1"]
    assert page.inner_text("#matches") == "1 of 7"
    page.keyboard.press("Control+a")
    page.keyboard.press("Backspace")
    assert page.locator(".row:visible").count() == 7


def test_the_page_leads_with_the_blamed_commits_as_text_and_ends_with_the_plots(visit, hostile_report, hostile):
    ((run, _),) = hostile_report.jobs
    commit = CommitInfo("c" * 40, hostile, hostile, "javascript:window.hacked=1//pull/1")
    blamed = []
    for verdict, details, count in (("culprit", CULPRIT, 8), ("suspect", commit, 1)):
        finding = Finding(test=hostile, variant=hostile, verdict=verdict, details=[details], bad="b" * 40)
        test = BrokenTest(run, NightAnswer(finding=finding, since=run.record.id, checked_in=run.record.id))
        blamed.append(BlamedCommit(Blame.of(finding), [test] * count))
    digest = Digest(blamed, [OpenFailures("cpu", hostile, hostile, [hostile], [hostile])])
    page = visit(Report(hostile_report.jobs, digest=digest))
    assert page.inner_text("h1") == "Failed: 1 new failure, 1 culprit, 1 suspect"
    headings = [text.split()[0] for text in page.locator("h2").all_inner_texts()]
    assert (headings[:4], headings[-1]) == (["Culprit", "Suspect", "Still", "New"], "Timeline")
    assert page.eval_on_selector_all(".blamed a", "links => links.map(a => a.href)") == [CULPRIT.pull_request]
    assert page.locator("img").count() == 0
    assert page.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    assert page.locator(".culprit li:visible").count() == 5
    page.click(".culprit summary")
    assert page.locator(".culprit li:visible").count() == 8


def test_only_success_is_green(visit, make_run):
    for conclusion in ("success", "failure", "error", "skipped", "cancelled", "running"):
        page = visit(Report([(make_run("success", ["passed"]), None), (make_run(conclusion), None)]))
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            red, green, blue = page.evaluate(
                r"getComputedStyle(document.querySelector('h1')).color.match(/\d+/g).map(Number)"
            )
            assert (green > max(red, blue)) == (page.inner_text("h1") == "Passed") == (conclusion == "success")


def test_utilisation_lines_up_with_its_step(visit, make_run):
    run = make_run("success", ["passed"] * 3)
    start = run.record.steps[1].started.timestamp()
    write_usage(run.path, [Usage(samples=[UsageSample(start, start + 10, {"gpu": 50})])])
    page = visit(Report([(run, None)]))
    plot, frame, step = (page.locator(name).bounding_box() for name in ("path", ".plot svg", "rect >> nth=1"))
    assert [plot["x"], plot["width"]] == pytest.approx([step["x"], step["width"]], abs=1)
    assert plot["height"] == pytest.approx(frame["height"] / 2, abs=1)


def bisection(make_run, findings):
    run = make_run("success", ["failed"])
    run.record.purpose = "bisect"
    (run.path / "bisect.json").write_bytes(msgspec.json.encode(findings))
    return Report([(run, None)])


def test_every_verdict_of_a_bisection_is_shown_as_text(visit, make_run, hostile):
    findings = [
        Finding(
            test=hostile,
            verdict=verdict,
            bad="b" * 40,
            details=[CommitInfo("c" * 40, hostile, hostile, "javascript:window.hacked=1")],
            culprit_packages=[CulpritPackage("pip:numpy", "1.0", hostile, "2.1")],
            evidence=[Observation(hostile, True, 3, 0, 1, hostile)],
            message=hostile,
            notes=[hostile],
            command=hostile,
            environment={hostile: hostile},
        )
        for verdict in get_args(Verdict)
    ]
    page = visit(bisection(make_run, findings))
    assert page.locator("h2 .badge").all_inner_texts() == list(get_args(Verdict))
    assert page.locator("img, a[href^=javascript]").count() == 0
    assert page.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    assert "first bad: 2.1" in page.inner_text("section")


def test_a_step_is_marked_between_its_two_commits_and_an_outlier_does_not_flatten_it(visit, make_run):
    columns = [(1.0, [1.0, 1.01, 0.99, 1.0, 50.0]), (None, []), (1.0, [1.0, 1.02]), (1.2, [1.2, 1.21]), (1.2, [1.2])]
    samples = [
        Samples(commit=f"{at}" * 40, position=at, where=f"at {at}", exact=True, typical=typical, values=values)
        for at, (typical, values) in enumerate(columns)
    ]
    change = MetricChange(size=0.2, interval=(0.19, 0.21), pairs=10)
    commits, sides = [CommitInfo("3" * 40, "A", "Slower")], ("at 2", "at 3")
    step = MetricStep(verdict="culprit", commits=commits, sides=sides, before=1.0, after=1.2, change=change, share=1.0)
    metric = Metric(before=1.0, after=1.2, name="time", unit="s", change=change, steps=[step], measurements=samples)
    page = visit(bisection(make_run, [Finding(test="check", verdict="culprit", bad="4" * 40, metric=metric)]))
    assert [page.locator(name).count() for name in (".column", "circle", "circle.beyond")] == [5, 10, 1]
    band, parent, child = (
        page.locator(name).bounding_box() for name in (".band rect", ".typical >> nth=1", ".typical >> nth=2")
    )
    middles = [bar["x"] + bar["width"] / 2 for bar in (parent, child)]
    assert [band["x"], band["x"] + band["width"]] == pytest.approx(middles, abs=2)
    assert parent["y"] - child["y"] > band["height"] / 2
    assert "+0.2 s (+20.0%)" in page.inner_text("table")
    assert page.inner_text("h1") == "Bisect: 20% slower, culprit"


@pytest.mark.parametrize("width", [1280, 390])
def test_large_numbers_colour_codes_and_a_long_author_are_readable(visit, make_run, width):
    samples = [
        Samples(commit=f"{at}" * 40, position=at, where=f"at {at}", exact=True, typical=value, values=[value])
        for at, value in enumerate((100e9, 125e9))
    ]
    change = MetricChange(size=25e9, interval=(25e9, 25e9), pairs=3)
    metric = Metric(before=100e9, after=125e9, name="flops (.*)", change=change, measurements=samples)
    commit = CommitInfo("3" * 40, "A very long name " * 20, "Count the operations twice")
    message = "#x1B[31mToo many#x1B[0m"
    finding = Finding(test="check", verdict="culprit", bad="4" * 40, metric=metric, details=[commit], message=message)
    page = visit(bisection(make_run, [finding]))
    page.set_viewport_size({"width": width, "height": 800})
    assert page.inner_text("h1") == "Bisect: 25% higher, culprit"
    assert page.inner_text(".finding > pre") == "Too many"
    label = page.locator("svg text", has_text="120,000,000,000").bounding_box()
    assert label["x"] >= page.locator("svg").bounding_box()["x"]
    assert page.get_by_text("Count the operations twice").bounding_box()["height"] < 30
    assert page.evaluate("document.documentElement.scrollWidth") == width
