"""Verdicts of an earlier bisect guide the next one, and its answer rests on runs that it makes itself."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from knobs import FILE, answers, knob, knob_file, other_native, other_python, python
from scripted import ScriptedMachine
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.packages.index import Release
from torchrepro.bisect.packages.swaps import Swap, SwapOracle
from torchrepro.bisect.point_images import PointImages
from torchrepro.engine.base import Image
from torchrepro.images.suite_layer import LAYER_LABEL

DROPPED = "stored verdicts"
BUILDS, ALONE = "builds-09d7eefa5a9bc252", "tests-dae12c3b7da1fbb6"  # The names of two journals.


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


def test_a_whole_files_verdicts_that_name_no_case_still_guide(scripted):
    commits = scripted.history(other_python(), python("a"), other_python())
    scripted.bisect(commits, FILE)
    journal = max(scripted.machine.home.glob("bisect/tests-*"), key=lambda path: path.stat().st_mtime)
    stored = journal.read_text()
    assert '"signature":"T::test_a: ' in stored
    journal.write_text(stored.replace('"signature":"T::test_a: ', '"signature":"'))  # As format 1 was first written.
    done = scripted.bisect(commits, FILE)
    assert (answers(done, commits), DROPPED in done.stderr) == ([("culprit", [2])], False)


def test_journals_keep_the_names_keys_and_lines_that_earlier_releases_wrote(scripted, tmp_path):
    """Never update the expected values: users' stored verdicts have them."""
    machine = ScriptedMachine(tmp_path / "machine", scripted.upstream.path)
    bisector = replace(scripted, machine=machine)
    commits = bisector.history(other_native(), python("a"), other_native())
    bisector.bisect(commits, knob("a"))
    bisector.bisect(commits, FILE)
    bisector.bisect(commits, "--command=python -c 'pass'")
    journals = {path.stem: path.read_text() for path in (machine.home / "bisect").iterdir()}
    assert set(journals) == {BUILDS, ALONE, "tests-63daf3eabd63b4dd", "tests-fff50a0caf140e1f"}

    good, bad = (bisector.build(sha)["id"] for sha in (commits[0], commits[-1]))
    compiled = json.loads(journals[BUILDS])["image"]
    assert journals[BUILDS] == f'\n{{"image":"{compiled}","is_broken":false,"key":"{commits[1]}","format":1}}'
    lines = journals[ALONE].splitlines()[1:]
    assert lines[0] == (
        '{"result":"failed","signature":"AssertionError: # != #","message":"AssertionError: 1 != 0",'
        f'"whole_file":false,"key":"{bad}","format":1}}'
    )
    keys = {json.loads(line)["key"] for line in lines}
    assert {good, compiled, f"{compiled}+{commits[2]}", f"{bad}+{commits[0]}", f"{bad}-{commits[2]}"} <= keys


def test_images_with_a_suite_or_with_other_packages_keep_their_keys_too():
    commits = SimpleNamespace(last=2, sha="c{}".format, change=lambda at: SimpleNamespace(sha=f"c{at}"))
    commits.can_be_patched = lambda *_: True
    stored = SimpleNamespace(supply=SimpleNamespace(has_one_image=False))
    context = SimpleNamespace(options=SimpleNamespace(pip=()))
    images = PointImages(SimpleNamespace(context=context, stored_images=stored), commits, ends=None)
    images.own_image = {0: Image("i0"), 2: Image("i2", {LAYER_LABEL: "s1"})}.get
    assert [images.at_hand(point).key for point in (Point(1, 2), Point(2, 2, undone=1))] == ["i2+c1@s1", "i2-c1@s1"]

    swaps = SwapOracle(SimpleNamespace(context=None, images=images), good=Point(0, 0), bad=Point(2, 2))
    release = Release("b", "1", "b-1.whl", "00", "https://example.invalid/b-1.whl")
    keys = [swaps.key(swap) for swap in (Swap(), Swap(frozenset("ab")), Swap(frozenset("a"), release))]
    assert keys == ["i2@s1", "i2@s1&b65d2efaeecbe99e", "i2@s1&b4eb17d06bad2c38"]
