"""Bisect over a local index of 30 nights. Night N is the Nth of September."""

import re
import shutil
import threading
from dataclasses import dataclass, field, replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from knobs import knob, knob_file, native, other_native, other_python, python, write_upstream
from lab import Machine, Upstream, case_file
from nightly_index import NightlyIndex, cut_nightly, edit_wheel, use_index
from scripted import ScriptedMachine

pytestmark = pytest.mark.slow

PINNED = "test/test_pinned.py::T::test_it"
LATE = 'def test_born_failing(self): self.fail()\ndef test_c(self): self.assertFalse(python("c"))'
MISSING = (1, 2, 10, 11, 18, 19, 30)
# A night that is not here has one harmless commit.
CHANGES = {
    1: [{"test/test_pinned.py": case_file("def test_it(self): self.assertTrue(pinned.WORKS)", "pinned")}],
    5: [{"test/test_late.py": knob_file(LATE)}],
    7: [other_python(), python("a"), other_python()],
    13: [other_native(), other_python(), native("b"), other_native()],
    19: [other_native(), python("c")],
    20: [other_native(), other_python()],
    24: [python("d")],
    28: [],  # The commit of night 27, and from here on a newer dependency.
}


def day(night):
    return f"2026-09-{night:02}"


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["User-Agent"].partition("/")[0], self.path))
        if status := self.server.fails(*self.server.asked[-1]):
            self.send_error(status)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@dataclass
class Month:
    upstream: Upstream
    server: ThreadingHTTPServer
    commits: dict = field(default_factory=dict)  # By night.

    def machine(self, folder, kind=Machine):
        machine = kind(folder, self.upstream.path)
        use_index(machine, f"http://127.0.0.1:{self.server.server_port}")
        return machine

    def installed(self):
        """The nights whose wheels were downloaded."""
        return {int(path.partition(".dev202609")[2][:2]) for _, path in self.server.asked if ".dev" in path}


@pytest.fixture(scope="module")
def served(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("month")
    upstream, index, commits = write_upstream(sample, folder / "upstream"), NightlyIndex(folder / "index"), {}
    for night in range(1, 31):
        commits[night] = [upstream.commit(files) for files in CHANGES.get(night, [other_python()])]
        cut_nightly(upstream, day(night))
    wheels = index.publish_nights(upstream, missing=[day(night) for night in MISSING])
    for version in (1, 2):
        index.publish_module("pinned", version, f"WORKS = {version == 1}\n")
    for date, wheel in wheels.items():
        edit_wheel(wheel, "METADATA", f"Requires-Dist: pinned=={1 if date < day(28) else 2}\n")
        edit_wheel(wheel, "torch/version.py", f"bundled_library_works = {date < day(7)}\n")
    edit_wheel(wheels[day(23)], "METADATA", "Requires-Dist: withdrawn\n")
    edit_wheel(wheels[day(24)], "torch/__init__.py", "raise ImportError('libgomp.so.1 is missing')\n")
    wheels[day(25)].write_bytes(wheels[day(25)].read_bytes()[:1000])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=index.folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Month(upstream, server, commits)
        server.shutdown()


@pytest.fixture
def month(served):
    served.server.asked, served.server.fails = [], lambda _agent, _path: None
    return served


@pytest.fixture(scope="module")
def warm(served, tmp_path_factory):
    """It keeps the nights that earlier tests installed."""
    machine = served.machine(tmp_path_factory.mktemp("warm"))
    yield machine
    shutil.rmtree(machine.path)


@pytest.fixture
def quick(served, tmp_path):
    """It reads the real index, and only pretends to install a wheel."""
    return served.machine(tmp_path / "quick", ScriptedMachine)


def installs(done):
    return done.stderr.count("Installing the wheel of")


def bisect(machine, *arguments, code=0):
    tests = [f"--test={word}" if word.startswith("test/") else word for word in arguments]
    return machine.run("bisect", "--engine=host", *tests, "--json", code=code)


def found(done):
    return [(result["verdict"], result["commits"]) for result in done.json["results"]]


def test_a_month_gives_a_python_culprit_from_a_few_wheels_and_a_resume_installs_none(month, quick):
    arguments = ("--good", "2.14.0.dev20260903+cpu", "--bad", day(22), knob("a"))
    done = bisect(quick, *arguments)
    assert (found(done), done.json["compiles"]) == ([("culprit", [month.commits[7][1]])], 0)
    assert month.server.asked.count(("torchrepro", "/torch/")) == 1
    assert f"--sha {day(22)} --build" in done.json["markdown"]
    assert 2 < installs(done) <= 2 + 5  # The ends, and a halving of the 14 between them.
    again = bisect(quick, *arguments)
    assert (found(again), installs(again)) == (found(done), 0)


def test_a_native_break_comes_to_its_night_and_one_in_a_gap_to_a_suspect(month, quick):
    done = bisect(quick, "--good", day(12), "--bad", day(20), knob("b"), knob("c"))
    assert found(done) == [("range", month.commits[13]), ("suspect", [month.commits[19][1]])]
    native_break, in_a_gap = done.json["results"]
    assert (native_break["good_night"]["date"], native_break["bad_night"]["date"]) == (day(12), day(13))
    assert f"The index has no wheel of {day(18)}" in " ".join(in_a_gap["notes"])
    assert ("compiles nothing" in native_break["notes"][-1], "budget" in done.json["markdown"]) == (True, False)
    assert not done.json["out_of_budget"]
    # To build a night is to install its wheel. No other commit can be built here.
    assert set(re.findall(r"(\S+) --build", done.json["markdown"])) == {day(20)}
    assert not [step for record in quick.records() for step in record["steps"] if step["kind"] == "compile"]


def test_broken_wheels_are_skipped(month, warm):
    done = bisect(warm, "--good", day(22), "--bad", day(26), knob("d"))
    assert found(done) == [("culprit", month.commits[24])]
    for night, words in {23: "cannot be installed", 24: "does not import", 25: "cannot be installed"}.items():
        assert done.stderr.count(f"Skipping the wheel of {day(night)}, which {words}") == 1
    assert month.installed() == {22, 23, 24, 25, 26}


def test_a_change_in_how_wheels_are_made_is_blamed_on_no_commit(month, warm):
    check = "python -c 'import torch; assert torch.version.bundled_library_works'"
    assert found(bisect(warm, "--good", day(6), "--bad", day(7), "--command", check)) == [("environment", [])]


def test_two_nights_of_one_commit_differ_in_a_dependency(month, warm):
    for ends in ((27, 28), (27, 29)):
        (result,) = bisect(warm, "--good", day(ends[0]), "--bad", day(ends[1]), PINNED).json["results"]
        assert result["verdict"] == "environment"
        assert {"name": "pip:pinned", "before": "1", "after": "2"} in result["packages"]
    tested = (warm.test(day(night), "--engine=host", "-i", "test_pinned", code=None) for night in (27, 28))
    assert [(run["image"]["wheel"], run["conclusion"]) for run in tested] == [
        ("2.14.0.dev20260927+cpu", "success"),
        ("2.14.0.dev20260928+cpu", "failure"),
    ]


def test_two_nights_of_one_commit_have_an_order(month, warm):
    (result,) = bisect(warm, "--find-fix", "--good", day(28), "--bad", day(27), PINNED).json["results"]
    assert f"--good {day(27)} --bad {day(28)} --test" in result["next_command"]


def test_the_latest_night_may_hold_the_fix_with_no_new_commit(month, tmp_path):
    upstream = Upstream(shutil.copytree(month.upstream.path, tmp_path / "upstream"))
    upstream.git("update-ref", "refs/heads/nightly", "nightly~2")
    machine = replace(month, upstream=upstream).machine(tmp_path / "machine")
    bisect(machine, "--find-fix", "--bad", day(27), PINNED, "--dry-run")
    assert "No nightly is newer" in bisect(machine, "--find-fix", "--bad", day(28), PINNED, code=2).stderr


def test_with_no_good_end_it_looks_back_over_the_nights_and_across_a_gap(month, quick):
    assert found(bisect(quick, "--bad", day(20), knob("c"))) == [("suspect", [month.commits[19][1]])]
    oldest = bisect(quick, "--bad", day(3), "--command", "python -c 1/0", code=4).json
    assert (
        oldest["results"][0]["notes"][0].endswith("no earlier wheel to compare with."),
        oldest["out_of_budget"],
    ) == (True, False)


def test_a_new_test_is_searched_over_the_nights_too(month, quick):
    tests = (f"test/test_late.py::T::test_{name}" for name in ("born_failing", "c"))
    done = bisect(quick, "--good", day(3), "--bad", day(22), *tests)
    assert found(done) == [("new-test", month.commits[5]), ("suspect", [month.commits[19][1]])]


@pytest.mark.parametrize(
    ("ends", "told", "nights"),
    [
        (lambda c: ("--good", day(11), "--bad", day(18)), "nearest later", (9, 20)),
        (lambda c: ("--good", c[7][0], "--bad", c[13][1]), "nearest earlier", (6, 13)),
        (lambda c: ("--good", day(18), "--bad", day(11), "--find-fix"), "nearest earlier", (9, 20)),
        (lambda c: ("--good", day(26)), "though it is earlier", (26, 29)),
    ],
)
def test_an_end_with_no_wheel_gives_way_to_a_night(month, tmp_path, ends, told, nights):
    done = bisect(month.machine(tmp_path / "machine"), *ends(month.commits), knob("a"), "--dry-run")
    commits = sum(len(month.commits[night]) for night in range(nights[0] + 1, nights[1] + 1))
    assert (told in done.stderr, done.json["estimates"][0]["commits"], month.installed()) == (True, commits, set())


def test_an_end_that_is_named_and_newer_than_every_wheel_is_refused(month, tmp_path):
    machine = month.machine(tmp_path / "machine")
    refused = bisect(machine, "--good", day(26), "--bad=nightly", knob("a"), "--dry-run", code=2)
    assert f"newer than the index's newest wheel, of {day(29)}" in refused.stderr


def test_a_release_gives_way_to_the_nights_around_its_branch_unless_they_have_expired(month, tmp_path):
    upstream, machine = month.upstream, month.machine(tmp_path / "machine")
    for tag, base in {
        "v2.5.0": month.commits[1][0],
        "v2.6.0": month.commits[7][0],
        "v2.7.0": month.commits[13][0],
    }.items():
        upstream.git("tag", tag, upstream.git("commit-tree", f"{base}^{{tree}}", "-p", base, "-m", "Release"))
    said = bisect(machine, "--good=2.6.0", "--bad=2.7.0", knob("a"), "--dry-run").stderr
    assert (f"Using {day(6)}" in said, f"Using {day(13)}" in said, said.count("is not on main")) == (True, True, 2)
    for good in ("2.5.0", day(2)):
        refused = bisect(machine, "--good", good, "--bad=2.7.0", knob("a"), code=2)
        assert f"older than the index's oldest wheel, of {day(3)}" in refused.stderr
    assert "the same wheel" in bisect(machine, "--good", day(29), knob("a"), code=2).stderr
    assert machine.records() == []


def test_an_outage_is_no_verdict_and_is_not_remembered(month, tmp_path):
    machine, arguments = month.machine(tmp_path / "machine"), ("--good", day(6), "--bad", day(8), knob("a"))
    month.server.fails = lambda _agent, _path: 504
    assert "Cannot fetch" in bisect(machine, *arguments, code=3).stderr
    for night in (6, 8):
        month.server.fails = lambda _agent, _path: None
        machine.run("build", "--engine=host", "--sha", day(night))
    outages = (
        lambda _agent, _path: 404,
        lambda agent, _path: agent == "pip" and 503,
        lambda _agent, path: path.endswith(".whl") and 429,
        lambda _agent, path: path == "/pinned/" and 502,
    )
    for month.server.fails in outages:
        assert bisect(machine, *arguments, code=3).json["results"] == []
    month.server.fails = lambda _agent, _path: None
    assert found(bisect(machine, *arguments)) == [("culprit", [month.commits[7][1]])]
