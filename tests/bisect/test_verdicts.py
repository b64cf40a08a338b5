"""What bisect says about each kind of history, on real git histories."""

from knobs import BROKEN, FILE, answers, knob, knob_file, native, other_native, other_python, python

SKIP = "raise unittest.SkipTest('not today')"
COIN = "test/test_coin.py::T::test_it"


def test_python_commits_take_no_compile(scripted):
    commits = scripted.history(
        python("b", SKIP) | python("c", "raise KeyError('another')"),
        python("order"),
        python("a") | python("b", "return 0"),
        python("b") | python("c"),
        {"docs/source/notes.md": "Other words.\n"},
    )
    tests = [*map(knob, "abcd"), "test/test_order.py::T::test_b_suffers", COIN]
    done = scripted.bisect(commits, *tests)
    assert answers(done, commits) == [
        ("culprit", [3]),
        ("culprit", [4]),
        ("range", [1, 2, 3, 4]),
        ("not-reproduced", []),
        ("culprit", [2]),
        ("flaky", []),
    ]
    first, *_, ordered, flaky = done.json["results"]
    assert (done.json["compiles"], first["scope"], ordered["scope"]) == (0, "alone", "file")
    assert first["posterior"] >= 0.99
    assert "order-dependent" in ordered["notes"][0]
    assert [bool(seen["failed"] and seen["passed"]) for seen in flaky["evidence"]] == [True, True]
    assert f"- {commits[3]} ` Change ` by ` Test `" in done.json["markdown"]


def test_a_skip_in_mid_range_is_never_a_pass(either):
    commits = either.history(other_python(), python("a", SKIP), other_python(), python("a"))
    done = either.bisect(commits, knob("a"))
    assert answers(done, commits) == [("range", [2, 3, 4])]
    assert f"It was skipped at {commits[2][:12]}, {commits[3][:12]}" in done.json["markdown"]

    # A mistyped test is no reason to build the good end, nor to look for one.
    mistyped = (knob("tpyo"), "test/test_knbos.py::T::test_a")
    done = either.bisect(commits[2:], *mistyped, "--max-compiles=0", code=4)
    assert answers(done, commits) == [("inconclusive", [])] * 2
    assert ("built first" in done.stderr, done.json["out_of_budget"]) == (False, False)
    alone = either.machine.run("bisect", "--engine=host", "--bad", commits[-1], "--test", mistyped[0], code=4)
    assert "built first" not in alone.output


def test_new_tests_are_judged_on_their_own_binaries(scripted):
    """On the bad binaries the third fails from its arrival, and the fourth runs before it really did."""
    body = """
def test_born_failing(self): self.fail()
def test_python(self): self.assertFalse(python("a"))
def test_native(self): self.assertFalse(native("b"))
@unittest.skipUnless(native("b"), "no kernel")
def test_waits(self): self.fail()
"""
    commits = scripted.history(
        other_python(), {"test/test_new.py": knob_file(body)}, python("a"), native("b"), other_python()
    )
    tests = [f"test/test_new.py::T::test_{name}" for name in ("born_failing", "python", "native", "waits")]
    done = scripted.bisect(commits, *tests)
    assert answers(done, commits) == [("new-test", [2]), ("culprit", [3]), ("culprit", [4]), ("unskipped", [4])]
    assert done.json["compiles"] == 0


def test_a_suspect_is_announced_and_then_confirmed_or_cleared(scripted):
    commits = scripted.history(other_native(), python("a"), python("both"), native("both"), other_native())
    tests = knob("a"), knob("both")
    early = scripted.bisect(commits, *tests, "--no-confirm")
    assert (answers(early, commits), early.json["compiles"]) == ([("suspect", [2]), ("suspect", [3])], 0)
    assert "Compiling" not in early.stderr

    done = scripted.bisect(commits, *tests)
    assert (answers(done, commits), done.json["compiles"]) == ([("culprit", [2]), ("culprit", [4])], 2)
    assert done.stderr.index(f"Suspect for {tests[1]}: {commits[3][:12]}") < done.stderr.index("Compiling")
    assert f"Undoing {commits[3][:12]} also fixes it" in done.json["results"][1]["notes"][0]


def test_a_python_reland_is_named_and_not_the_commit_that_was_reverted(scripted):
    filler = other_python
    commits = scripted.history(python("a"), filler(), filler(), filler(), python("a", None), python("a"))
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("culprit", [6])]
    commits.append(scripted.upstream.commit(other_native()))
    assert answers(scripted.bisect(commits, knob("a"), "--no-confirm"), commits) == [("culprit", [6])]
    assert answers(scripted.bisect(commits[-2:], knob("a")), commits) == [("already-failing", [])]


def test_a_native_reland_is_named_and_two_tests_share_the_builds(scripted):
    commits = scripted.history(
        other_python(), native("a") | native("b"), other_native(), native("a", None), native("a")
    )
    done = scripted.bisect(commits, knob("a"), knob("b"))
    assert answers(done, commits) == [("culprit", [5]), ("culprit", [2])]
    compiled = [line for line in done.stderr.splitlines() if "Compiling" in line]
    assert len(compiled) == len(set(compiled)) == done.json["compiles"] <= 4  # One is the bad end with b undone.


def test_commits_that_do_not_build_are_skipped(either):
    commits = either.history({BROKEN: "not C++"}, native("a"), {BROKEN: None}, native("b"))
    done = either.bisect(commits, knob("a"), knob("b"))
    assert answers(done, commits) == [("range", [1, 2, 3]), ("culprit", [4])]
    assert done.json["results"][0]["notes"] == [
        f"PyTorch does not compile at {commits[1][:12]}, {commits[2][:12]}, so the search cannot judge the test there."
    ]
    again = either.bisect(commits, knob("a"), "--max-compiles=0")
    # The stored failures would have to be tried again, so only the budget can stand behind this range.
    assert answers(again, commits) == [("range", [1, 2, 3])]
    assert ("Compiling" in again.stderr, "budget" in again.json["markdown"]) == (False, True)


def test_submodules_come_and_go_and_python_can_feed_the_binary(host, sample):
    """A kernel includes a file of torch/_native, and two tests look for a submodule in the image."""
    sources = {
        **native("a", '\n#include "torch/_native/table.py"\n'),
        **python("b", "return not os.path.exists('../third_party/one/version.txt')"),
        **python("c", "return os.path.exists('../third_party/two/version.txt')"),
    }
    upstream = host.upstream
    host.history()
    upstream.git("submodule", "--quiet", "add", sample.path, "third_party/one")
    commits = [upstream.commit({**sources, "torch/_native/table.py": "0\n"})]
    commits.append(upstream.commit({"torch/_native/table.py": "1\n"}))
    upstream.git("rm", "--quiet", "--force", "third_party/one")
    commits.append(upstream.commit())
    upstream.git("submodule", "--quiet", "add", sample.path, "third_party/two")
    commits.append(upstream.commit())
    done = host.bisect(commits, *map(knob, "abc"))
    assert answers(done, commits) == [("culprit", [1]), ("culprit", [2]), ("culprit", [3])]


def test_a_file_that_stops_importing_is_found(either):
    breaks, mends = {FILE: ("import os", "import gone, os")}, {FILE: ("gone, ", "")}
    commits = either.history(breaks, other_python())
    done = either.bisect(commits, knob("a"))
    assert (answers(done, commits), done.json["results"][0]["notes"]) == ([("culprit", [1])], [])
    assert "No module named 'gone'" in done.json["markdown"]

    # A whole file stands for its cases, and a test in a broken file is not a new one.
    commits.append(either.upstream.commit(mends | python("a")))
    assert answers(either.bisect(commits[2:], knob("a")), commits) == [("changed-failure", [3])]
    assert answers(either.bisect(commits, FILE), commits) == [("range", [1, 2, 3])]
