"""Each verdict is worded from the one table, and alike in the Markdown and on the page."""

from html import unescape
from typing import get_args

import msgspec
import pytest

from answers import CULPRIT, SUSPECT
from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.metric import Metric, MetricVerdict
from torchrepro.answers.stored import Blame
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.publish.notify.notice import Notice
from torchrepro.report.bisect_markdown import answer_blocks
from torchrepro.report.bisect_page import render_bisection
from torchrepro.report.html import render_html, render_page
from torchrepro.report.markdown import render_markdown
from torchrepro.report.model import Report
from torchrepro.report.wording import meaning


def finding(verdict, commits=(CULPRIT,), **fields):
    shas = [commit.sha for commit in commits]
    return Finding(test="t", verdict=verdict, commits=shas, details=list(commits), bad="b" * 40, **fields)


def both_forms(make_run, found):
    return "\n\n".join(answer_blocks([found], None)), unescape(render_bisection(make_run("success"), [found]))


def test_the_table_has_a_row_for_each_verdict():
    assert list(VERDICTS) == list(get_args(Verdict))


def test_only_these_verdicts_blame_a_commit_for_a_failure():
    blames = {verdict: Blame.of(finding(verdict)) for verdict in VERDICTS}
    assert {verdict: blame.verdict for verdict, blame in blames.items() if blame} == {
        **dict.fromkeys(("culprit", "new-test", "unskipped", "changed-failure"), "culprit"),
        "suspect": "suspect",
    }
    assert Blame.of(finding("culprit", backwards=True)) is Blame.of(finding("culprit", [CULPRIT, SUSPECT])) is None


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("verdict", VERDICTS)
def test_the_markdown_and_the_page_say_the_same(make_run, verdict, backwards):
    found = finding(verdict, backwards=backwards, posterior=1.0, command="python t.py", reproduce="torchrepro repro")
    assert meaning(found) and "{" not in meaning(found)
    for text in both_forms(make_run, found):
        assert all(words in text for words in (meaning(found), "Confidence: 0.999", "Or in its image:"))
        assert ("the bad end lacks it" in text) == (backwards and VERDICTS[verdict].is_proved)
        assert ("toolchain pin" in text) == (verdict == "environment")


@pytest.mark.parametrize("verdict", [*get_args(MetricVerdict), "fix", "no-change", "inconclusive"])
def test_each_verdict_on_a_metric_has_a_sentence(verdict):
    sentence = meaning(finding(verdict, metric=Metric(before=1.0, after=2.0)))
    assert sentence and "{" not in sentence and "fails" not in sentence


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("passed", "words"), [(3, "fixes it"), (0, "changes how it fails")])
def test_a_suspect_is_said_to_fix_the_test_only_if_it_passed(backwards, passed, words):
    undone = Observation("without it", False, 3 - passed, passed, 0)
    assert words in meaning(finding("suspect", evidence=[undone], backwards=backwards))


def test_no_form_shows_the_login_in_a_stored_command(make_run):
    run = make_run("failure")
    run.record.reproduce = "torchrepro test --upstream http://me:private@127.0.0.1/x"
    report = Report([(run, None)])
    for text in (render_html(report), render_markdown(report), "\n".join(Notice.of(report).lines)):
        assert "--upstream http://127.0.0.1/x" in text


def test_a_log_page_masks_an_old_steps_secret_in_any_spelling(make_run):
    record = make_run("failure", ["failed"]).record
    step = msgspec.structs.replace(record.steps[0], env={"MY_TOKEN": "it's private"})
    log = "plain it's private, quoted 'it'\"'\"'s private', in a URL it%27s%20private"
    page = render_page("log.html", None, record=record, step=step, text=log, is_cut=False)
    assert (page.count("***"), "private" in page) == (3, False)
