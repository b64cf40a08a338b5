"""The page, in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from lab import lacking
from torchrepro.model.usage import Usage, UsageSample, write_usage
from torchrepro.report.files import write_report
from torchrepro.report.model import Report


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

    page.fill("#filter", "T::OLD known")
    assert page.locator("h2:visible").all_inner_texts() == ["Still failing 1"]
    assert page.inner_text("#matches") == "1 of 7"
    page.fill("#filter", "")
    assert page.locator(".row:visible").count() == 7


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
