"""`report --file-issues`, against a stand-in for GitHub."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from answers import CULPRIT, SUSPECT, write_answers
from github_server import MOVED_REPOSITORY, READ_ONLY_TOKEN, REPOSITORY, serve_github
from records import write_run
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.errors import Conclusion

BLAMED = ("culprit", CULPRIT)


@pytest.fixture
def github():
    with serve_github() as server:
        yield server


@pytest.fixture
def night(github, new_machine, sample):
    """Reports a run on a runner of its own, which knows of no other night."""

    def report(number, statuses, verdicts=None, code=0, repository=REPOSITORY, env=(), **fields):
        machine = new_machine(sample.path, **github.env | dict(env))
        (machine.config / "platforms/other.yml").write_text("extends: sample")
        run = write_run(machine.home / "runs", statuses, sample.nights[number], **fields)
        write_answers(machine, run, verdicts or {})
        report.again = lambda: machine.run(
            "report", "--platform", run.record.platform, "--file-issues", repository, "--json", code=code
        )
        return report.again()

    return report


def actions(done):
    return [(issue["number"], issue["action"]) for issue in done.json["issues"]]


def test_a_culprit_has_one_issue_however_long_the_list_and_whoever_imitates_it(github, night):
    for number in range(205):
        github.add("Something else", is_pull_request=number % 2)
    verdicts = {"a": BLAMED, "b": BLAMED, "c": ("suspect", SUSPECT)}
    first = night(1, dict.fromkeys("abc", "failed"), verdicts)
    assert actions(first) == [(206, "opened")]
    issue = github.issues[-1]
    assert issue["title"] == "Tests fail since cccccccccccc: Fuse the add"
    assert re.findall(r"T::(\w) `", issue["body"]) == ["a", "b"]
    assert actions(night.again()) == [(206, "unchanged")]

    github.issues[0] |= {"body": issue["body"], "user": {"login": "passer-by", "type": "User"}}
    github.issues[1] |= {"body": issue["body"]}  # A pull request that quotes it.
    assert actions(night(2, dict.fromkeys("abd", "failed"), dict.fromkeys("abd", BLAMED))) == [(206, "updated")]
    assert re.findall(r"T::(\w) `", issue["body"]) == ["a", "b", "d"]
    assert github.writes == [("POST", "/repos/team/ci/issues"), ("PATCH", "/repos/team/ci/issues/206")]
    (draft,) = first.json["drafts"]
    assert all(text in Path(draft).read_text() for text in (CULPRIT.pull_request, "T.a", "T::b"))


def test_it_is_closed_only_when_every_test_has_passed_on_every_platform(github, night):
    red, green = dict.fromkeys("ab", "failed"), dict.fromkeys("ab", "passed")
    night(1, red, dict.fromkeys("ab", BLAMED))
    report_the_red_night_again = night.again
    night(1, {"a": "failed"}, {"a": BLAMED}, platform="other")
    assert actions(night(2, green, platform="other")) == [(1, "updated")]
    for statuses, fields in (
        ({"a": "skipped", "other": "passed"}, {}),
        ({"a": "flaky", "b": "failed"}, {}),
        (green, {"conclusion": Conclusion.CANCELLED, "code": 3}),
        (green, {"category": "inductor"}),
        (green, {"filtered": True}),
    ):
        assert actions(night(2, statuses, **fields)) == []
    assert actions(night(0, green)) == []  # A commit before the culprit.
    assert actions(night(2, {"a": "passed", "b": "skipped"})) == [(1, "updated")]
    assert actions(night(3, {"b": "passed"})) == [(1, "closed")]
    assert actions(report_the_red_night_again()) == [(1, "unchanged")]
    assert [(issue["state"], issue["state_reason"]) for issue in github.issues] == [("closed", "completed")]
    assert actions(night(3, red, {"a": BLAMED}, category="inductor")) == [(1, "reopened")]


def test_an_unchecked_culprit_gets_no_issue_or_draft_and_a_second_one_takes_its_test(github, new_machine, sample):
    machine, second = new_machine(sample.path, **github.env), ("culprit", SUSPECT)

    def night(number, verdicts, is_checked=True):
        run = write_run(machine.home / "runs", dict.fromkeys("ab", "failed"), sample.nights[number])
        write_answers(machine, run, verdicts, is_checked)
        return machine.run("report", "--file-issues", REPOSITORY, "--output", machine.path / "report", "--json")

    def is_shown_as_unchecked(done, how):
        text = Path(done.json["markdown"]).read_text()
        assert (actions(done), "drafts" in done.json, "### Culprit" in text) == ([], False, False)
        return "1 unchecked culprit" in text and re.search(rf"{how} on [\d-]{{10}} and unchecked since", text)

    assert is_shown_as_unchecked(night(0, dict.fromkeys("ab", BLAMED), is_checked=False), "found")
    assert actions(night(0, dict.fromkeys("ab", BLAMED))) == [(1, "opened")]
    assert is_shown_as_unchecked(night(1, {}), "proved")
    assert len(github.writes) == 1
    assert actions(night(2, {"a": second})) == [(1, "updated"), (2, "opened")]
    assert re.findall(r"T::(\w) ` (\w+ \w+)", github.issues[0]["body"]) == [("a", "fails for"), ("b", "was proved")]
    assert [path.name for path in machine.path.glob("report/upstream-*")] == [f"upstream-{SUSPECT.sha[:12]}.md"]
    assert actions(night(3, dict.fromkeys("ab", second))) == [(1, "closed"), (2, "updated")]


def test_a_rewritten_history_closes_the_issue_of_a_dropped_commit_and_no_other(github, new_machine, upstream):
    machine = new_machine(upstream.path, **github.env)

    def night(statuses, verdicts):
        run = write_run(machine.home / "runs", statuses, upstream.commit())
        write_answers(machine, run, {name: ("culprit", CommitInfo(sha, "A", "B")) for name, sha in verdicts.items()})
        return sorted(actions(machine.run("report", "--file-issues", REPOSITORY, "--json")))

    kept, dropped = upstream.commit(), upstream.commit()
    assert night(dict.fromkeys("ab", "failed"), {"a": kept, "b": dropped}) == [(1, "opened"), (2, "opened")]
    upstream.git("reset", "--quiet", "--hard", kept)
    assert night(dict.fromkeys("ab", "failed"), {}) == [(2, "closed")]
    assert "history was rewritten" in github.issues[1]["body"]
    assert night({"a": "passed", "b": "failed"}, {}) == [(1, "closed")]


def test_a_fix_on_a_branch_closes_nothing(github, night, new_machine, upstream):
    night(1, {"a": "failed"}, {"a": BLAMED})
    upstream.git("checkout", "--quiet", "-b", "fix")
    machine = new_machine(upstream.path, **github.env)
    write_run(machine.home / "runs", {"a": "passed"}, upstream.commit())
    done = machine.run("report", "--file-issues", REPOSITORY, "--json")
    assert (actions(done), "not of a commit on main" in done.stderr) == ([], True)


def test_an_issue_that_a_person_closed_or_damaged_is_not_filed_again(github, night):
    night(1, {"a": "failed"}, {"a": BLAMED})
    (issue,) = github.issues
    issue |= {"state": "closed", "body": "Seen.\r\n" + issue["body"].replace("\n", "\r\n")}
    assert actions(night(2, {"a": "failed"}, {"a": BLAMED})) == [(1, "updated")]
    assert issue["state"] == "closed"
    issue["body"] = issue["body"].replace(" format 1 ", " format 2 ")
    assert "from a newer torchrepro" in night.again().stderr
    assert len(github.writes) == 2


def test_two_platforms_that_open_it_at_once_leave_one_issue_with_both(github, night):
    night(1, {"b": "failed"}, {"b": BLAMED}, platform="other")
    theirs = github.issues.pop()
    github.before_create = lambda _: github.add(theirs["title"], theirs["body"])
    assert actions(night(1, {"a": "failed"}, {"a": BLAMED})) == [(2, "opened"), (1, "updated"), (2, "duplicate")]
    assert [issue["state"] for issue in github.issues] == ["open", "closed"]
    assert re.findall(r"### ` (.*) `", github.issues[0]["body"]) == ["other cpu", "sample cpu"]


def test_other_peoples_text_mentions_nobody_and_links_nothing(github, night, hostile):
    loud = "@pytorch/team #123 GH-4 pytorch/pytorch#5 https://github.com/pytorch/pytorch/issues/6 ``` @all --> `"
    commit = CommitInfo(CULPRIT.sha, loud, f"{loud} (#1234)", CULPRIT.pull_request)
    name = f"a\n```\n{loud}\n{hostile}".replace("\uffff", "")
    night(1, {name: ("failed", loud), f"b {loud}": "failed"}, dict.fromkeys((name, f"b {loud}"), ("culprit", commit)))
    (issue,) = github.issues
    page = MarkdownIt().render(issue["body"])
    outside_code = re.sub(r"<code[^>]*>.*?</code>", "", page, flags=re.DOTALL)
    link = "https://redirect.github.com/pytorch/pytorch/pull/1234"
    assert (outside_code.count(link), "@pytorch/team" in page) == (1, True)
    assert re.findall(r"[@#]|GH-|://|<img|<script", outside_code.replace(link, "") + issue["title"]) == []


@pytest.mark.parametrize(("count", "action"), [(1000, "closed"), (3000, "updated")])
def test_very_many_tests_fit_and_those_that_do_not_keep_it_open(github, night, count, action):
    names = [f"{number}{'x' * 300}" for number in range(count)]
    night(1, dict.fromkeys(names, "failed"), dict.fromkeys(names, BLAMED))
    assert actions(night(2, dict.fromkeys(names, "passed"))) == [(1, action)]
    assert ("closed by hand" in github.issues[0]["body"]) == (action == "updated")


def test_a_short_rate_limit_is_waited_for_and_a_lost_answer_makes_no_second_issue(github, night):
    github.throttled_writes = github.lost_answers = 1
    assert "502" in night(1, {"a": "failed"}, {"a": BLAMED}, code=3).stderr
    assert actions(night(2, {"a": "failed"}, {"a": BLAMED})) == [(1, "updated")]
    assert [method for method, _ in github.writes] == ["POST", "POST", "PATCH"]


@pytest.mark.parametrize(
    ("setting", "code", "fix"),
    [
        ({"env": {"GITHUB_TOKEN": READ_ONLY_TOKEN}}, 3, "issues: write"),
        ({"env": {"GITHUB_TOKEN": "ghs_expired"}}, 3, "has not expired"),
        ({"env": {"GITHUB_TOKEN": ""}}, 2, "Set GITHUB_TOKEN"),
        ({"repository": "team/absent"}, 3, "Check the repository's name"),
        ({"repository": MOVED_REPOSITORY}, 3, "as it is called now"),
        ({"remaining": 0}, 3, "rate limit is used up"),
    ],
)
def test_a_refusal_says_what_to_do_and_the_report_is_still_written(github, night, setting, code, fix):
    github.remaining = setting.pop("remaining", 1000)
    done = night(1, {"a": "failed"}, {"a": BLAMED}, code=code, **setting)
    assert (fix in done.stderr, "ghs_" in done.output, github.issues) == (True, False, [])
    assert "Culprit" in Path(done.json["html"]).read_text()


def test_nothing_is_ever_filed_upstream(github, night, sample):
    for repository in ("PyTorch/pytorch", "team/..", "team"):
        assert "--file-issues" in night(1, {"a": "failed"}, {"a": BLAMED}, code=2, repository=repository).stderr
    done = night(1, {"a": "failed"}, {"a": BLAMED}, code=2, upstream="https://github.invalid/Team/ci.git")
    assert ("is the upstream" in done.stderr, github.requests) == (True, [])
