"""Markdown and JUnit, as a reader of each sees them."""

import tracemalloc
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from torchrepro.model.record import Case, Counts
from torchrepro.report.files import append_job_summary, write_report
from torchrepro.report.junit import write_junit
from torchrepro.report.markdown import GITHUB_LIMIT, render_markdown
from torchrepro.report.model import Report
from torchrepro.util.errors import UsageError


def written(run):
    return write_report(Report([(run, None)]), run.path.parent / "out")


def junit(run):
    return ElementTree.parse(written(run)["junit"]).getroot()


def totals(element):
    return [int(element.get(name)) for name in ("tests", "failures", "errors", "skipped")]


def test_junit_has_a_suite_for_each_step(make_run, hostile):
    cases = [("a", "passed", 1), ("b[x::y]", "failed", 0), ("c", "flaky", 1), ("d", "skipped", 0)]
    root = junit(make_run("failure", ["failed", "passed"], cases, text=hostile))
    assert [totals(element) for element in (root, *root)] == [[4, 1, 0, 1], [2, 1, 0, 1], [2, 0, 0, 0]]
    assert [[case.get("name") for case in suite] for suite in root] == [["b[x::y]", "d"], ["a", "c"]]
    assert root.find(".//failure").get("message") == hostile.replace("\x00\x1b[31m\uffff", "")
    assert "Attempts: failed, passed" in root.findtext(".//testcase[@name='c']/system-out")


@pytest.mark.parametrize("outcome", ["error", "killed", "not-run", "running", "cancelled"])
def test_junit_shows_an_unfinished_step_as_an_error(make_run, outcome):
    assert totals(junit(make_run("error", [outcome], [("a", "passed", 0)]))[0]) == [2, 0, 1, 0]


@pytest.mark.parametrize("conclusion", ["failure", "error", "skipped", "cancelled", "running"])
def test_only_success_looks_like_it(make_run, conclusion):
    run = make_run(conclusion, ["passed"], [("a", "passed", 0)])
    assert totals(junit(run)) == [2, 0, 1, 0]
    assert "✅" not in written(run)["markdown"].read_text()


def test_junit_admits_to_lost_cases_and_keeps_stray_ones(make_run):
    run = make_run("failure", ["failed"], [("a", "failed", 0), ("stray", "failed", 7)])
    (run.path / "results.jsonl").unlink()
    del run.record.failures[0]
    assert [totals(suite) for suite in junit(run)] == [[1, 0, 1, 0], [1, 1, 0, 0]]


def test_junit_does_not_hold_the_cases_in_memory(make_run, tmp_path):
    run = make_run("failure", ["failed"])
    run.add_results(Case(f"t::T::{n}", "failed", ("failed",), 0, details="x" * 4000) for n in range(5000))
    run.record.counts = Counts(failed=5000)
    tracemalloc.start()
    with (tmp_path / "junit.xml").open("wb") as output:
        write_junit([run], output)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 < (tmp_path / "junit.xml").stat().st_size / 4
    assert len(ElementTree.parse(tmp_path / "junit.xml").getroot()[0]) == 5000


@pytest.mark.parametrize("name", ["results.jsonl", "logs", "logs/001-step0.log"])
def test_links_in_a_run_are_not_followed(make_run, tmp_path, name):
    run = make_run("error", ["killed"], [("a", "failed", 0)])
    run.log(0).parent.mkdir()
    run.log(0).write_text("logs-private")
    run.add_results([Case("results.jsonl-private", "failed", (), 0)])
    run.record.counts = Counts(failed=2)
    private = f"{name.partition('/')[0]}-private"
    assert private in written(run)["junit"].read_text()
    (run.path / name).symlink_to((run.path / name).rename(tmp_path / "elsewhere"))
    assert not any(private in path.read_text() for path in written(run).values())


def test_damaged_results_leave_the_last_report_whole(make_run, tmp_path):
    run = make_run("success", ["passed"], [("a", "passed", 0)])
    before = {path: path.read_bytes() for path in written(run).values()}
    (run.path / "results.jsonl").write_text('{"id": ')
    with pytest.raises(UsageError, match="cut off"):
        written(run)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_markdown_keeps_output_as_text(hostile_report):
    page = MarkdownIt("commonmark").enable("table").render(render_markdown(hostile_report))
    assert [tag for tag in ("<img", "<script", "<a ", "<h1", "\ufffd", "\x1b") if tag in page] == []
    assert page.count("<details>") == page.count("</details>") == 1
    places = [page.index(text) for text in ("paste &quot;", "New failures", "Still failing", "known:", "numpy")]
    assert places == sorted(places)


def test_markdown_of_a_huge_run_fits_and_says_what_it_cut(make_run, tmp_path):
    run = make_run("failure", ["failed"], [(f"{n}{'😀' * 600}", "failed", 0) for n in range(150)], text="😀" * 400)
    report = Report([(run, None)])
    assert "and 50 more" in render_markdown(report)
    summary = tmp_path / "summary"
    summary.write_text("x" * (GITHUB_LIMIT - 100_000))
    append_job_summary(report, summary)
    assert summary.stat().st_size <= GITHUB_LIMIT
    last = summary.read_text().rpartition("## ❌")[2]
    assert "paste 😀" in last
    assert "**Cut to fit the size limit:** Failures" in last
