"""Fixes, ends in the wrong order, and ends on two branches."""

import shlex

from knobs import FILE, answers, knob, native, other_python, python
from lab import TORCHREPRO

SKIP = "raise unittest.SkipTest('not today')"


def run_as_printed(scripted, line):
    assert "scripts/invoke bisect " in line
    return scripted.machine.call(*TORCHREPRO, *shlex.split(line)[1:], "--json")


def test_a_fix_is_found_and_each_wrong_way_to_ask_leads_to_it(scripted):
    commits = scripted.history(
        python("a") | native("b"), other_python(), python("a", None), native("b", None), other_python()
    )
    old, new = commits[1], commits[-1]
    refused = scripted.bisect([new, old], knob("a"), knob("b"), code=2)
    *_, for_a_break, _, for_a_fix = refused.stderr.strip().splitlines()
    done = run_as_printed(scripted, for_a_fix)
    assert answers(done, commits) == [("fix", [3]), ("fix", [4])]
    assert f"The Python of {commits[3][:12]} applies cleanly to the bad end" in done.json["markdown"]

    assert f"--good {old} --bad {new}" in for_a_break
    (passes,) = scripted.bisect([old, new], knob("a")).json["results"]
    assert (passes["verdict"], "--find-fix" in passes["notes"][0]) == ("not-reproduced", True)
    assert answers(run_as_printed(scripted, passes["next_command"]), commits) == [("fix", [3])]


def test_a_fix_among_python_commits_alone_is_said_to_apply(scripted):
    commits = scripted.history(python("a"), other_python(), python("a", None), other_python())
    done = scripted.bisect([commits[-1], commits[1]], knob("a"), "--find-fix")
    assert answers(done, commits) == [("fix", [3])]
    assert f"The Python of {commits[3][:12]} applies cleanly to the bad end" in done.json["markdown"]


def test_ends_on_two_branches_are_searched_by_way_of_their_shared_ancestor(scripted):
    broken = python("a") | python("c") | python("d", SKIP)
    main = scripted.history(broken, other_python(), python("c", None), python("b"), other_python())
    scripted.upstream.git("checkout", "--quiet", "-B", "release", main[1])
    release = [scripted.upstream.commit(files) for files in (python("c", None), python("a", None), python("d", None))]
    scripted.upstream.git("checkout", "--quiet", "main")
    done = scripted.bisect(["release", main[-1]], knob("a"), knob("b"), knob("d"))
    found = [(result["verdict"], result["commits"], result["backwards"]) for result in done.json["results"]]
    assert found == [("fix", [release[1]], True), ("culprit", [main[4]], False), ("unskipped", [release[2]], True)]
    assert "It is skipped at this commit's parent" in done.json["markdown"]


def test_a_failure_that_went_away_without_a_fix_says_what_the_commit_did(scripted):
    commits = scripted.history(
        python("a") | python("b") | python("c"),
        python("a", SKIP),
        {FILE: ("def test_b(", "def unused(")},
        python("c", "raise KeyError('newer')"),
    )
    done = scripted.bisect([commits[-1], commits[1]], *map(knob, "abc"), "--find-fix")
    assert answers(done, commits) == [("skipped", [2]), ("removed", [3]), ("changed-failure", [4])]
    assert "the bad end's error at this commit's parent" in done.json["markdown"]
    assert "fixes" not in done.json["markdown"]
