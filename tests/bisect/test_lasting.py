"""A commit is blamed only for a break that is real, and that lasts to the bad end."""

import pytest

from knobs import answers, knob, knob_file, native, other_native, other_python, python

FILE = "test/test_lasting.py"
TEST = f"{FILE}::T::test_it"
SKIP = python("s", "raise unittest.SkipTest('not today')")
EITHER = "python('s') or python('x') or python('y') or native('x') and not native('fix') or native('y')"
# For each history: when the test fails, the commits, and the answer.
HISTORIES = {
    "fixed in other files": (
        EITHER,
        [native("x"), *(other_native() for _ in range(5)), native("fix"), other_native(), native("y"), other_native()],
        ("culprit", [9]),
    ),
    "fixed, and the undo conflicts": (
        EITHER,
        [native("x") | native("z", 2), native("z", 3), other_native(), other_native(), native("fix"), native("y")],
        ("culprit", [6]),
    ),
    "switched off and on again": (
        "python('x') and (not python('off') or python('on'))",
        [python("x"), *(other_python() for _ in range(4)), python("off"), python("on"), other_python()],
        ("culprit", [7]),
    ),
    "reverted after a second break": (
        EITHER,
        [python("x"), other_python(), python("y"), python("x", None), other_python()],
        ("range", [2, 3, 4]),
    ),
    "reverted behind a skip": (
        EITHER,
        [python("x"), SKIP, python("x", None), python("y"), python("s", None), other_python()],
        ("range", [2, 3, 4, 5]),
    ),
    "a range that was fixed": (
        EITHER,
        [SKIP, python("x"), python("s", None), *(other_python() for _ in range(5)), python("x", None), python("y")],
        ("culprit", [10]),
    ),
}


def history(bisector, body, *changes):
    return bisector.history({FILE: knob_file(f"def test_it(self):\n    {body}")} | native("z"), *changes)[1:]


@pytest.mark.parametrize(("fails", "changes", "answer"), HISTORIES.values(), ids=HISTORIES)
def test_a_break_that_did_not_last_is_not_blamed(scripted, fails, changes, answer):
    commits = history(scripted, f"self.assertFalse(bool({fails}))", *changes)
    done = scripted.bisect(commits, TEST)
    assert answers(done, commits) == [answer]
    assert (f"It first broke in {commits[1][:12]}" in done.json["markdown"]) == (answer[0] == "range")


def test_a_new_test_that_came_with_another_error_is_followed_to_its_break(scripted):
    file = {FILE: knob_file("def test_it(self): self.assertFalse(python('e') or python('x'))")}
    arrival = file | python("e", "raise KeyError('k')")
    commits = scripted.history(other_python(), arrival, python("e", None), other_python(), python("x"), other_python())
    assert answers(scripted.bisect(commits, TEST), commits) == [("culprit", [5])]


def test_a_fix_is_the_commit_that_passes_whatever_the_numbers_did(scripted):
    commits = scripted.history(python("a", "return 2"), python("a", "return 7"), python("a", "return 0"))
    assert answers(scripted.bisect(commits[:0:-1], knob("a"), "--find-fix"), commits) == [("fix", [3])]


def counting(tmp_path):
    return f"with open('{tmp_path}/runs', 'a') as runs:\n        run = runs.write('x') and runs.tell()\n    "


@pytest.mark.parametrize("failures", [1, 2, 5, 9])
def test_nobody_is_blamed_for_a_test_that_fails_its_first_runs_wherever_they_are(scripted, tmp_path, failures):
    body = f"{counting(tmp_path)}self.assertTrue(run > {failures})"
    commits = history(scripted, body, other_python(), other_python())
    assert answers(scripted.bisect(commits, TEST), commits) == [("flaky", [])]


def test_an_outage_on_the_first_run_does_not_become_the_error_that_is_sought(scripted, tmp_path):
    body = f"{counting(tmp_path)}if run == 1: raise ConnectionError('down')\n    self.assertFalse(python('x'))"
    commits = history(scripted, body, other_python(), python("x"), other_python())
    assert answers(scripted.bisect(commits, TEST), commits) == [("culprit", [2])]
