"""A commit is blamed only for a break that is real, and that lasts to the bad end."""

import pytest

from knobs import answers, knob, knob_file, native, other_native, other_python, python
from scripted import ScriptedEngine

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


def test_a_forward_fix_in_other_files_is_tried_though_undoing_the_first_break_cures_the_second(scripted):
    commits = history(scripted, "self.assertFalse(bool(native('x') and (not native('guard') or native('y'))))")
    others = [(other_native(), None) for _ in range(5)]
    changes = [*others[:3], (native("x"), "Add a kernel (#1234)"), others[3], (native("guard"), "Fix #1234"), others[4]]
    commits += [scripted.upstream.commit(*change) for change in (*changes, (native("y"), None))]
    assert answers(scripted.bisect(commits, TEST), commits) == [("culprit", [8])]


def test_a_break_that_was_fixed_and_put_back_after_a_stored_image_gets_its_second_culprit(scripted):
    changes = native("x"), other_python(), native("x", "0"), other_python(), native("x"), other_python()
    commits = history(scripted, "self.assertFalse(native('x'))", *changes)
    scripted.build(commits[2])
    assert answers(scripted.bisect(commits, TEST), commits) == [("culprit", [5])]


def test_each_answer_says_how_far_the_break_has_been_followed(scripted):
    commits = history(scripted, "self.assertFalse(native('x'))", native("x"), *(other_native() for _ in range(6)))

    def said(*more):
        return scripted.bisect(commits, TEST, *more).json["markdown"]

    for stored in (0, 3, -1):
        scripted.build(commits[stored])
    assert "A later fix and a second break have not been ruled out yet." in said("--max-compiles=0")
    scripted.build(commits[1])
    assert f"It breaks in {commits[1][:12]}. Showing that this break lasts" in said("--max-compiles=0")
    assert f"| {commits[-1][:12]} with {commits[1][:12]} undone, compiled | 0 | 1 |" in said()


def test_a_bad_end_that_does_not_build_points_to_a_search_of_the_build(scripted):
    commits = history(scripted, "pass", native("x"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptedEngine, "_compile", lambda *_: print("x.cpp:1:1: error: no") or 1)
        said = scripted.bisect(commits, TEST, code=4).json["markdown"]
    assert ("use --build in place of --test" in said, "in its image" in said) == (True, False)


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
