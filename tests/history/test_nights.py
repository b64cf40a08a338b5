"""Which runs count, for which night, and in what order."""

import re

import pytest

from lab import TORCHREPRO
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity, PlannedJob
from torchrepro.model.run import new_run_id
from torchrepro.util.errors import Conclusion


def by_hand(past, sha, statuses, **fields):
    return past.run(0, statuses, sha=sha, scheduled=False, group=new_run_id(), **fields)


def test_only_runs_that_stand_for_their_commit_count(past):
    past.write(a="pf")
    others = [
        {"filtered": True},
        {"edited": ("torch/x.py",)},
        {"extra_env": ("A=1",)},
        {"replay_of": new_run_id()},
        {"foreign": True},
        {"untrusted": True},
        {"sha": UNKNOWN_COMMIT},
        {"purpose": "repro"},
        {"platform": "cuda"},
        {"suite": "rccl"},
    ]
    for number, fields in enumerate(others):
        past.run(1, {"a": "passed", "b": "passed"}, **fields)
        past.run(2 + number, {"a": "passed"}, **fields)
    assert past.rows() == {"a": "pf"}
    assert past.rows("--nights=1") == {"a": "f"}
    assert past.rows("--suite=rccl") == {"a": "pp", "b": "p-"}


def test_an_unverified_night_is_marked_and_gives_way_to_a_verified_run(past):
    past.write(a="pf")
    by_hand(past, past.sha(1), {"a": "passed", "b": "passed"}, sha_unverified=True)
    past.run(2, {"a": "failed"}, sha_unverified=True)
    assert past.rows() == {"a": "pff"}
    assert [night["unverified"] for night in past.found["nights"]] == [False, False, True]
    assert f"({past.sha(2)[:12]}, unverified)" in past.done.stderr


def test_releases_on_branches_of_their_own_make_a_history_but_stay_out_of_mains(past, sample, upstream):
    past.machine.upstream, releases = upstream.path, []
    for name in ("old", "new"):
        upstream.git("checkout", "--quiet", "-b", name, "main")
        releases.append(upstream.commit())
        by_hand(past, releases[-1], {"a": "failed"}, sha_unverified=True, upstream=str(upstream.path))
    test = past.machine.call(*TORCHREPRO, "history", "--json").json["tests"][0]
    assert (test["statuses"], test["failing_since"]) == (["failed", "failed"], releases[0])
    by_hand(past, sample.nights[0], {"a": "passed"}, upstream=str(upstream.path))
    assert past.rows() == {"a": "p"}
    assert "Left out 2 commits of another branch" in past.done.stderr


def test_an_empty_history_says_why(past):
    run = past.run(0, {"a": "failed"}, filtered=True)
    assert past.rows() == {}
    assert past.found["notes"] == [f"The last run, {run.record.id}, is left out, as it was narrowed by a filter."]


def test_a_night_with_no_result_is_shown_and_is_never_a_pass(past):
    past.write(a="pf")
    past.run(2, {}, conclusion=Conclusion.CANCELLED)
    past.run(3, {}, category="build", steps=[], conclusion=Conclusion.FAILURE, image=ImageIdentity(ref=""))
    past.run(4, {"b": "passed"}, category="sgpu")
    (past.run(5, {"a": "passed"}).path / "results.jsonl").write_text('{"id": ')
    (past.run(6, {"a": "passed"}).path / "run.json").write_text("{")
    test = past.read("--category=cpu")["a"]
    assert (test["row"], test["failing_since"]) == ("pf----", past.sha(1))
    endings = [{"cpu": "cancelled"}, {"build": "failure"}, {"sgpu": "success"}, {"cpu": "error"}]
    assert [night["conclusions"] for night in past.found["nights"][2:]] == endings
    assert "Left out 1 run whose record cannot be read" in past.done.stderr
    assert "The results of 1 job cannot be read" in past.done.stderr


def test_runs_by_hand_are_in_the_order_of_their_commits_and_a_branch_is_left_out(past, sample, upstream):
    upstream.git("reset", "--quiet", "--hard", sample.nights[-1])
    upstream.git("checkout", "--quiet", "-b", "private")
    past.machine.upstream = upstream.path
    for night, status in ((3, "failed"), (0, "passed"), (2, "failed")):
        by_hand(past, sample.nights[night], {"a": status}, upstream=str(upstream.path))
    by_hand(past, sample.nights[1], {}, category="build", steps=[])
    fix = by_hand(past, upstream.commit(), {"a": "passed"}, upstream=str(upstream.path))
    test = past.read()["a"]
    assert (test["row"], test["failing_since"]) == ("pff", sample.nights[2])
    assert fix.record.sha[:12] in past.found["notes"][0]

    # The last run names the platform and the upstream, and the order is in the index.
    past.machine.program("git", "exit 1")
    assert past.machine.call(*TORCHREPRO, "history", "--json").json == past.found


def test_without_git_the_order_of_the_runs_has_to_do_and_a_note_says_so(past, tmp_path):
    past.machine.upstream = tmp_path / "gone"
    by_hand(past, past.sha(5), {"a": "passed"})
    by_hand(past, past.sha(4), {"a": "failed"})
    assert past.rows() == {"a": "pf"}
    assert "in the order in which they ran" in past.found["notes"][0]


def test_two_scheduled_nights_may_share_a_commit_and_a_run_by_hand_only_fills_gaps(past):
    past.run(0, {"a": "passed"})
    past.run(1, {"a": "failed", "b": "skipped"}, sha=past.sha(0))
    by_hand(past, past.sha(0), {"a": "passed", "b": "passed"})
    assert past.rows() == {"a": "pf", "b": "-p"}


def test_a_later_and_smaller_run_of_a_commit_does_not_hide_a_failure(past):
    by_hand(past, past.sha(0), {"a": "failed", "b": "failed"})
    by_hand(past, past.sha(0), {"b": "passed"}, tier="sanity", files=("test_x -k b",))
    assert past.rows() == {"a": "f", "b": "k"}  # One commit on which it failed and passed.
    assert past.found["nights"][0]["conclusions"] == {"cpu": "failure"}


_RED, _GREEN = {"a": "failed"}, {"a": "passed"}
_NIGHT = {"tier": "critical", "files": ("test_x", "test_y")}
_SANITY = {"tier": "sanity", "files": ("test_y",)}
_CANCELLED = _NIGHT | {"conclusion": Conclusion.CANCELLED}
_ONLY_BUILT = {"category": "build", "steps": [], "planned_jobs": (PlannedJob("cpu"),)}


@pytest.mark.parametrize(
    ("first", "second", "conclusion", "title"),
    [
        (({}, _CANCELLED), ({"b": "passed"}, _SANITY), "cancelled", "Cancelled"),
        (({}, _ONLY_BUILT), ({"b": "passed"}, _SANITY), "error", "Infrastructure error"),
        (({}, _ONLY_BUILT), (_GREEN, _NIGHT), "success", "Passed"),
        ((_GREEN, _NIGHT), ({}, _CANCELLED), "success", "Passed"),
        ((_RED, _NIGHT), (_GREEN, _NIGHT), "success", "Passed"),
        ((_RED, _NIGHT), (_RED, _NIGHT), "failure", "Failed"),
        ((_RED, _NIGHT), (_RED, {"tier": "critical", "shard": (1, 2)}), "failure", "Failed"),
    ],
)
def test_a_night_ends_as_the_report_of_its_commit_does(past, tmp_path, first, second, conclusion, title):
    for statuses, fields in (first, second):
        by_hand(past, past.sha(0), statuses, **fields)
    past.read("--output", str(tmp_path / "site"))
    (page,) = (tmp_path / "site").glob("nights/*/report.html")
    assert past.found["nights"][0]["conclusions"]["cpu"] == conclusion
    assert f"<title>{title} (" in page.read_text()
    assert not re.search(r"\b2\s+failed", re.sub("<.*?>", " ", page.read_text()))  # One test is counted once.
    assert past.machine.inspect("report", past.sha(0), "--no-fail-on-error")["conclusion"] == conclusion


def test_a_red_filtered_run_beside_a_green_night_gets_a_note(past):
    past.write(a="p")
    red = past.run(0, {"b": "failed"}, filtered=True, scheduled=False, group="actions-9")
    assert past.rows() == {"a": "p"}
    (note,) = past.found["notes"]
    assert f"The filtered run {red.record.id} failed" in note
