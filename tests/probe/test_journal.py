import shutil

import pytest

from lab import ROOT
from torchrepro.probe.journal import Built, Journal
from torchrepro.probe.trials import Trial
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "state", tmp_path / "cache")
    shutil.copytree(ROOT / "tests/fixtures/ledger-format-1", home.state / "bisect")
    return home


def test_format_1_still_loads(home):
    assert Journal(home, "builds", Built).entries == {
        "c1": [Built(image="i1")],
        "c2": [Built(image=None)],
    }
    assert Journal(home, "tests", Trial).entries == {
        "i1": [Trial(result="passed"), Trial(result="absent")],
        "i1+c3": [Trial(result="failed", signature="Error: #", message="Error: 1", whole_file=True)],
    }


def test_a_commit_that_failed_only_in_a_kept_tree_is_not_broken(home):
    assert not Journal(home, "builds", Built).entries["c2"][0].is_broken


def test_a_line_that_a_kill_cut_off_costs_only_itself(home):
    path = home.state / "bisect/builds.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    Journal(home, "builds", Built).add("c3", Built("i3"))
    assert list(Journal(home, "builds", Built).earlier) == ["c1", "c3"]


def test_dropping_the_earlier_entries_keeps_ours_on_disk(home):
    journal, ours = Journal(home, "tests", Trial), Trial(result="failed")
    journal.add("i1", ours)
    journal.drop_earlier()
    assert Journal(home, "tests", Trial).earlier == {"i1": [ours]}


def test_a_newer_format_is_refused(home):
    (home.state / "bisect/builds.jsonl").write_text('{"image":"i3","key":"c3","format":2}')
    with pytest.raises(UsageError, match="newer torchrepro"):
        Journal(home, "builds", Built)


def test_verdicts_are_looked_up_under_the_name_that_format_1_gave_them(machine, sample):
    test = "test/test_autograd.py::TestAutograd::test_grad_accumulates"
    culprit = sample.culprits[test]
    machine.run("bisect", "--engine=host", "--good", f"{culprit}~1", "--bad", culprit, "--test", test)
    assert (machine.home / "bisect/tests-593f4f3c6317eb39.jsonl").exists()
