"""Which failures a search takes for the bad end's: by the error beneath its wrappers, and by its steady numbers."""

from itertools import pairwise

import pytest

from knobs import answers, knob, knob_file, other_python, python

COMPILED = """
def test_it(self):
    for name, error in (("a", "KeyError: 'buf0'"), ("b", "ValueError: wrong strides")):
        if python(name):
            raise type("BackendCompilerFailed", (Exception,), {})(f"backend='inductor' raised:\\n{error}")
"""
TEST = "test/test_it.py::T::test_it"


def file_with(body):
    return {"test/test_it.py": knob_file(body)}


def test_of_two_faults_with_one_headline_the_lasting_one_is_named_and_shown(scripted):
    changes = (python("a"), other_python(), python("a", "return 0"), python("b"), other_python())
    commits = scripted.history(file_with(COMPILED), *changes)[1:]
    done = scripted.bisect(commits, TEST)
    assert answers(done, commits) == [("culprit", [4])]
    assert "```\nValueError: wrong strides\n```" in done.json["markdown"].replace("```text", "```")


def test_a_fault_that_hid_behind_a_reverted_one_does_not_blame_that_one(scripted):
    commits = scripted.history(file_with(COMPILED), python("a"), python("b"), python("a", "return 0"))[1:]
    assert answers(scripted.bisect(commits, TEST), commits) == [("range", [1, 2, 3])]


@pytest.mark.parametrize(
    "check", [knob("a"), "--command=python -c 'import torch; v = torch.python(\"a\"); assert not v, v'"]
)
def test_a_commit_that_only_changes_the_numbers_is_told_from_the_one_that_broke_the_test(scripted, check):
    commits = scripted.history(python("a", "return 2"), other_python(), python("a", "return 7"), other_python())
    done = scripted.bisect(commits, check)
    assert answers(done, commits) == [("changed-failure", [3])]
    (result,) = done.json["results"]
    assert [note for note in result["notes"] if commits[1][:12] in note and "AssertionError: 2" in note]
    assert "failed with other numbers" in {seen["other"] for seen in result["evidence"]}
    assert answers(scripted.bisect(commits[1:], check), commits) == [("changed-failure", [3])]


@pytest.mark.parametrize(
    "values", ["1 + random.random()", "1 + next(itertools.__dict__.setdefault('n', itertools.count())) % 3"]
)
def test_random_numbers_leave_the_culprit_as_it_is(scripted, values):
    commits = scripted.history(
        other_python(), python("a", f"import itertools, random; return {values}"), other_python()
    )
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("culprit", [2])]


def test_a_night_with_other_steady_numbers_is_new_and_one_with_random_numbers_is_not(scripted):
    random = python("b", "import random; return 1 + random.random()")
    commits = scripted.history(python("a", "return 2") | random, other_python(), python("a", "return 7"))[1:]
    machine = scripted.machine
    runs = [machine.test(sha, "--build", "--engine=host", "-i", "test_knobs", code=1)["id"] for sha in commits]
    triages = [machine.inspect("triage", later, "--against", earlier) for earlier, later in pairwise(runs)]
    new = [[test["id"] for test in triage["new"]] for triage in triages]
    assert new == [[], [knob("a")]]


def test_an_expected_failure_that_passes_has_a_culprit_and_one_that_lost_its_mark_has_not(scripted):
    body = '@unittest.expectedFailure\ndef test_it(self): self.assertTrue(python("a"))'
    commits = scripted.history(file_with(body), other_python(), python("a"), other_python())[1:]
    assert answers(scripted.bisect(commits, TEST), commits) == [("culprit", [2])]

    unmarked = file_with(body.partition("\n")[2])
    commits = scripted.history(file_with(body), other_python(), unmarked)[1:]
    done = scripted.bisect(commits, TEST)
    assert answers(done, commits) == [("unskipped", [2])]
    assert done.json["results"][0]["evidence"][0]["other"] == "expected to fail"
