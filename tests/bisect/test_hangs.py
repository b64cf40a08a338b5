"""A search for a hang, or for a process that does not exit cleanly, waits no longer than it must."""

import json
import os
from unittest import mock

import pytest

from knobs import answers, knob_file, other_python, python
from scripted import ScriptedEngine
from torchrepro.bisect import hang_limits
from torchrepro.cli.main import main

TIMEOUT, FOR_EVER = 7200, 10**6
TAKES = "--command=python -c 'import torch; print(5 + torch.python(\"a\"))'"
TEST = "test/test_exit.py::T::test_it"
AT_EXIT = """
def test_it(self):
    import atexit, time
    atexit.register([lambda: None, lambda: time.sleep(600), os.abort][python("a")])
    self.assertFalse(python("b"))
"""


@pytest.fixture
def waits(scripted, monkeypatch):
    """A check takes as many seconds as it prints, on a clock that jumps. This lists how long each was given."""
    run, given = ScriptedEngine.run, []

    def timed(engine, step, placement, watch):
        code = run(engine, step, placement, watch)
        if step.kind != "command":
            return code
        needed, seconds = int(watch.log.read_text()), 0
        while seconds < min(needed, step.needs.timeout) and not (watch.gives_up and watch.gives_up(watch.log)):
            scripted.machine.store.clock_offset += 5
            seconds += 5
        given.append(seconds)
        return code if seconds >= needed else None

    monkeypatch.setattr(ScriptedEngine, "run", timed)
    return given


def test_a_hang_is_waited_out_only_on_the_bad_end_and_at_its_culprit(scripted, waits):
    later = (other_python() for _ in range(8))
    commits = scripted.history(other_python(), other_python(), python("a", f"return {FOR_EVER}"), *later)
    done = scripted.bisect(commits, TAKES, f"--timeout={TIMEOUT}s")
    assert answers(done, commits) == [("culprit", [3])]
    assert waits.count(TIMEOUT) == 2
    assert max(set(waits) - {TIMEOUT}) <= 60
    assert done.json["results"][0]["message"].endswith("Timed out after 2 h.")


def test_a_commit_that_only_makes_it_slow_is_not_blamed_for_the_hang(scripted, waits):
    slow, hangs = python("a", "return 500"), python("a", f"return {FOR_EVER}")
    commits = scripted.history(other_python(), slow, other_python(), other_python(), hangs, other_python())
    assert answers(scripted.bisect(commits, TAKES, f"--timeout={TIMEOUT}s"), commits) == [("culprit", [5])]
    assert min(seconds for seconds in waits if seconds > 5) < 500, "No slow pass was cut short, so this shows nothing."


@pytest.fixture
def bisect(host, monkeypatch, capsys):
    """Bisect in this process, where the limits can be made short. The tests run in processes of their own."""
    monkeypatch.setattr(hang_limits, "_LONGEST_EXIT", 2.0)
    monkeypatch.setattr(hang_limits, "_SPARE_AT_EXIT", {"alone": 0.3, "file": 0.6})

    def run(commits, *words):
        with mock.patch.dict(os.environ, host.machine.env, clear=True):
            assert main(list(map(str, ["bisect", *host.machine.options, *words, "--json"]))) == 0
        (result,) = json.loads(capsys.readouterr().out)["results"]
        return result["verdict"], list(map(commits.index, result["commits"])), result["message"]

    return run


def history(host, *changes):
    return host.history({"test/test_exit.py": knob_file(AT_EXIT)}, *changes)[1:]


@pytest.mark.slow
@pytest.mark.parametrize(("value", "words"), [(1, "did not exit"), (2, "failed at exit")], ids=["hang", "crash"])
def test_a_test_that_passes_and_does_not_exit_cleanly_has_a_culprit(host, bisect, value, words):
    commits = history(host, python("a", f"return {value}"), other_python())
    verdict, named, message = bisect(commits, *host.arguments(commits, TEST))
    assert (verdict, named, words in message) == ("culprit", [1], True)


@pytest.mark.slow
def test_a_recorded_hang_at_exit_is_found_without_its_timeout(host, bisect):
    commits = history(host, python("a"), other_python())
    red = host.machine.test(commits[-1], "--build", "--engine=host", "-i", "test_exit", "--timeout=4s", code=1)
    assert [case["message"] for case in red["failures"]] == [
        "The tests ended, but their process did not exit. Timed out after 4 s."
    ]
    assert bisect(commits, red["id"], "--good", commits[0], "--engine=host", "--timeout=2h")[:2] == ("culprit", [1])


@pytest.mark.slow
def test_a_crash_at_exit_on_every_commit_hides_no_other_failure(host, bisect):
    commits = history(host, python("a", "return 2"), other_python(), python("b"))[1:]
    assert bisect(commits, *host.arguments(commits, TEST))[:2] == ("culprit", [2])
