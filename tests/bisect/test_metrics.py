"""`bisect --metric` on the sample, where commits turn knobs that add up to the number."""

import re

from knobs import BROKEN, answers, knob_file, native, other_native, other_python, python

NUMBER = r"cost: (\S+)"
PRINTS = 'python -c \'from torch.knobs import *; print("cost:", 100 + python("a") + native("b"))\''


def steps(done):
    (result,) = done.json["results"]
    return [(step["verdict"], step["change"]["size"], step["share"]) for step in result["metric"]["steps"]]


def test_a_python_step_and_a_native_one_are_found_within_each_budget(scripted):
    commits = scripted.history(
        other_native(),
        python("a", "return 30"),
        {BROKEN: "This is no C++."},
        {BROKEN: None},
        other_python(),
        native("b", 10),
        other_native(),
    )
    check = ("--command", PRINTS, "--metric", NUMBER)

    early = scripted.bisect(commits, *check, "--no-confirm")
    assert answers(early, commits) == [("suspect", [2])]
    assert early.json["results"][0]["unfinished"]
    assert (early.json["compiles"], steps(early)) == (0, [("range", 10, 0.25), ("suspect", 30, 0.75)])

    done = scripted.bisect(commits, *check)
    assert answers(done, commits) == [("culprit", [2, 6])]
    assert steps(done) == [("culprit", 30, 0.75), ("culprit", 10, 0.25)]
    metric = done.json["results"][0]["metric"]
    assert (metric["before"], metric["after"]) == (100, 140)
    assert sum(len(one["values"]) for one in metric["measurements"]) == done.json["probes"]
    assert f"| {commits[6][:12]} | culprit | 130 | 140 | +10 (+7.7%) | exact | 25% |" in done.json["markdown"]

    swapped = scripted.bisect(commits[::-1], *check, "--find-fix", "--max-compiles=0")
    assert answers(swapped, commits) == [("fix", [2, 6])]
    assert (swapped.json["compiles"], steps(swapped)) == (0, steps(done))


def test_a_step_against_the_whole_change_is_not_blamed(either):
    commits = either.history(python("a", "return 100"), python("a", "return 20"))
    done = either.bisect(commits, "--command", PRINTS, "--metric", NUMBER)
    assert answers(done, commits) == [("culprit", [1])]
    assert steps(done) == [("culprit", 100, 5), ("culprit", -80, -4)]
    assert f"| {commits[2][:12]} | the other way | 200 | 120 |" in done.json["markdown"]


def test_a_resume_is_not_promised_the_measurements(host):
    commits = host.history(other_python())
    for sha in commits:
        host.build(sha)
    done = host.bisect(commits, "--command=sleep 1", "--metric=time", "--max-time=1", code=4)
    assert "measures afresh" in done.json["markdown"]
    assert "measures afresh" in host.bisect(commits, "--command=sh -c 'kill -9 $$'", "--metric=time", code=3).output


def test_ends_that_are_alike_or_give_no_number(host):
    commits = host.history(other_python(), python("a", "raise ValueError('It <broke>')"))
    alike = host.bisect(commits[:2], "--command", PRINTS, "--metric", NUMBER)
    assert answers(alike, commits) == [("no-change", [])]
    assert alike.json["results"][0]["metric"]["change"]["interval"] == [0, 0]

    for ends, command, pattern, note, output in [
        (commits, PRINTS, NUMBER, "fails with exit code 1", "ValueError: It <broke>"),
        (commits[:2], PRINTS, r"took (\d+)", "prints nothing that matches", "cost: 100"),
        (commits[:2], "no-such-program", "time", "fails with exit code 127", "no-such-program: No such file"),
    ]:
        (result,) = host.bisect(ends, "--command", command, "--metric", pattern, code=4).json["results"]
        assert (result["verdict"], result["commits"]) == ("inconclusive", [])
        assert note in result["notes"][0] and output in result["message"]


def test_a_step_in_a_tests_time_or_in_memory_is_found(scripted):
    """On this machine, the figure is the last number that a check prints."""
    slow_test = knob_file("def test_it(self): print(1 + python('a'))")
    commits = scripted.history({"test/test_slow.py": slow_test}, other_python(), python("a"), other_python())[1:]
    timed = scripted.bisect(commits, "test/test_slow.py::T::test_it", "--metric=time")
    assert (answers(timed, commits), steps(timed)) == ([("culprit", [2])], [("culprit", 1, 1)])

    grows = "python -c 'from torch.knobs import *; print(2**26 * (1 + python(\"a\")))'"
    done = scripted.bisect(commits, "--command", grows, "--metric=memory")
    assert (answers(done, commits), steps(done)) == ([("culprit", [2])], [("culprit", 2**26, 1)])
    assert re.search(r"The peak memory went from [\d.]+ MiB", done.json["markdown"])
