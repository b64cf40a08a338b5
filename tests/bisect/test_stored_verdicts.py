"""Verdicts of an earlier bisect steer the next one, and its answer rests on runs that it makes itself."""

import pytest

from knobs import FILE, answers, knob, knob_file, other_python, python

DROPPED = "stored verdicts"


@pytest.fixture
def outage(tmp_path):
    """While this file exists, the test fails on commits that look for it. No image holds it."""
    return tmp_path / "outage"


def needs_service(outage):
    return python("a", f"return os.path.exists('{outage}')")


def test_a_test_that_now_fails_everywhere_is_not_blamed_on_a_later_commit(scripted, outage):
    commits = scripted.history(needs_service(outage), other_python(), other_python())
    assert answers(scripted.bisect(commits[:2], knob("a")), commits) == [("not-reproduced", [])]
    outage.touch()
    done = scripted.bisect(commits[1:], knob("a"))
    assert answers(done, commits) == [("already-failing", [])]
    assert DROPPED in done.stderr
    assert done.json["results"][0]["evidence"][0]["passed"] == 0


def test_failures_that_were_stored_during_an_outage_hide_no_culprit(scripted, outage):
    commits = scripted.history(needs_service(outage), other_python(), python("a"))[1:]
    outage.touch()
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("already-failing", [])]
    outage.unlink()
    done = scripted.bisect(commits, knob("a"))
    assert (answers(done, commits), DROPPED in done.stderr) == ([("culprit", [2])], True)

    again = scripted.bisect(commits, knob("a"))
    assert (answers(again, commits), DROPPED in again.stderr) == ([("culprit", [2])], False)


def test_a_culprit_that_passes_now_is_cleared_though_both_ends_are_as_they_were(scripted, outage):
    commits = scripted.history(other_python(), needs_service(outage), other_python(), python("a"), other_python())
    outage.touch()
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("culprit", [2])]
    outage.unlink()
    done = scripted.bisect(commits, knob("a"))
    assert (answers(done, commits), DROPPED in done.stderr) == ([("culprit", [4])], True)


def test_a_new_test_that_passes_now_on_its_arrival_is_searched_from_there(scripted, outage):
    new = {"test/test_new.py": knob_file('def test_a(self): self.assertFalse(python("a"))')}
    commits = scripted.history(new | needs_service(outage), other_python(), python("a", "return True"))
    test = "test/test_new.py::T::test_a"
    outage.touch()
    assert answers(scripted.bisect(commits, test), commits) == [("new-test", [1])]
    outage.unlink()
    assert answers(scripted.bisect(commits, test), commits) == [("culprit", [3])]


def test_a_whole_files_verdicts_that_name_no_case_still_steer(scripted):
    commits = scripted.history(other_python(), python("a"), other_python())
    scripted.bisect(commits, FILE)
    journal = max(scripted.machine.home.glob("bisect/tests-*"), key=lambda path: path.stat().st_mtime)
    stored = journal.read_text()
    assert '"signature":"T::test_a: ' in stored
    journal.write_text(stored.replace('"signature":"T::test_a: ', '"signature":"'))  # As format 1 was first written.
    done = scripted.bisect(commits, FILE)
    assert (answers(done, commits), DROPPED in done.stderr) == ([("culprit", [2])], False)
