"""The commit that broke a build: with real CMake and ninja, on the sample's own build, and in containers."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from github_server import REPOSITORY, serve_github
from knobs import BROKEN, Bisector, answers, other_native, other_python
from lab import TORCHREPRO, lacking, wait_for

pytestmark = pytest.mark.slow

CMAKE = """cmake_minimum_required(VERSION 3.18)
set(CMAKE_CXX_COMPILER_FORCED TRUE)
project(small CXX)
file(GLOB sources c10/*.cpp)
add_executable(main ${sources})
"""
FILES = {
    "CMakeLists.txt": CMAKE,
    "c10/shared.h": "inline int shared() { return 1; }\n",
    "c10/a.cpp": '#include "shared.h"\nint used();\nint main() { return shared() + used(); }\n',
    "c10/b.cpp": "int used() { return 0; }\n",
}
BREAK = {"c10/a.cpp": ("shared() +", "missing() +")}
MEND = {"c10/a.cpp": ("missing() +", "shared() +")}
OBJECT = "CMakeFiles/main.dir/c10/a.cpp.o"


def comment(path="c10/b.cpp"):
    return {path: ("int ", f"/* {os.urandom(4).hex()} */ int ")}


def moved_down():
    return {"c10/a.cpp": ("#include", "\n\n#include")}


def bisector(new_machine, upstream, files, engine="host", **build):
    machine = new_machine(upstream.path)
    if build:
        machine.configure(build=build)
    upstream.git("branch", "--delete", "--force", "nightly")
    return Bisector(machine, upstream, upstream.commit(files), engine)


@pytest.fixture
def cmake(new_machine, upstream):
    """A build with CMake and ninja, whose compiler writes each file that it is run on into `compiled`."""
    if not (shutil.which("cmake") and shutil.which("ninja")):
        lacking("cmake or ninja is not installed")
    command = ["sh", "-ec", "cmake -G Ninja -B build; ninja -C build; echo the whole build ran"]
    made = bisector(new_machine, upstream, FILES, command=command, env={"CXX": "noting-c++"})
    made.compiled, made.fault = made.machine.path / "compiled", made.machine.path / "fault"
    note = f'case "$*" in *" -E "*) ;; *" -c "*) for last; do :; done; echo "${{last##*/}}" >>{made.compiled}; esac'
    made.machine.program("noting-c++", f'{note}\n! test -e {made.fault} || . {made.fault}\nexec c++ "$@"')
    return made


def result(done):
    (only,) = done.json["results"]
    return only


def runs_at(done, sha):
    return next((row["failed"], row["passed"]) for row in result(done)["evidence"] if row["where"] == sha[:12])


def test_only_the_object_is_compiled_and_each_run_of_the_proof_runs_the_compiler(cmake):
    commits = cmake.history(comment(), other_python(), BREAK, comment(), moved_down(), comment())
    cmake.machine.run("build", "--engine=host", "--sha", commits[-1], code=1)
    tree = cmake.machine.home / "cache/builds/sample-host/tree"
    (tree / "build/kept").touch()
    cmake.compiled.write_text("")
    done = cmake.machine.run("bisect", "--good", commits[0], commits[-1], "--json")
    assert answers(done, commits) == [("culprit", [3])]
    assert (runs_at(done, commits[2]), runs_at(done, commits[3])) == ((0, 4), (4, 0))
    assert [name for name in cmake.compiled.read_text().split() if "CMake" not in name] == ["a.cpp"] * done.json[
        "probes"
    ]
    assert (result(done)["command"], done.json["probes"] <= 10) == (f"ninja -C build {OBJECT}", True)
    assert done.json["markdown"].index(commits[3]) < done.json["markdown"].index("return missing()")
    assert (tree / "build/kept").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([BREAK, comment(), MEND, comment(), BREAK, comment(), moved_down()], ("culprit", [5])),
        # The mend and the second break are in a file that the first break did not touch.
        (
            [BREAK, {"c10/shared.h": "int missing();\n"}, {"c10/shared.h": "\n"}, moved_down(), moved_down()],
            ("culprit", [3]),
        ),
        ([comment(), {"c10/c.cpp": "int x = y;\n"}, comment()], ("culprit", [2])),
        ([comment(), {"c10/b.cpp": "int unused() { return 0; }\n"}, moved_down()], ("culprit", [2])),
        ([comment(), {"CMakeLists.txt": f"{CMAKE}message(FATAL_ERROR no)\n"}, comment()], ("culprit", [2])),
        ([{"c10/shared.h": "#include <absent>\n"}, BREAK, {"c10/shared.h": "\n"}], ("range", [1, 2, 3])),
    ],
    ids=["reverted", "fixed elsewhere", "a new file", "the linker", "configuration", "hidden by another error"],
)
def test_the_break_that_lasts_is_found_with_no_run(cmake, changes, expected):
    commits = cmake.history(*changes)
    assert answers(cmake.bisect(commits, "--build"), commits) == [expected]
    logs = "".join(log.read_text() for log in cmake.machine.home.glob("runs/*/logs/*"))
    assert "the whole build ran" not in logs


def test_a_fix_is_found_and_ends_in_the_wrong_order_are_refused(cmake):
    commits = cmake.history(BREAK, comment(), MEND, comment())
    ends = [commits[-1], commits[1]]
    assert answers(cmake.bisect(ends, "--build", "--find-fix"), commits) == [("fix", [3])]
    assert "--build --good" in cmake.bisect(ends, "--build", code=2).stderr


def test_a_good_end_that_fails_too_blames_no_commit(cmake):
    commits = cmake.history(comment(), moved_down(), comment())
    cmake.fault.write_text('case "$*" in *a.cpp) echo "a.cpp:1:1: error: the compiler is new"; exit 1; esac')
    assert answers(cmake.bisect(commits, "--build"), commits) == [("already-failing", [])]


def test_a_new_toolchain_is_no_commit_and_the_tree_of_another_is_left_alone(new_machine, upstream):
    sample = bisector(new_machine, upstream, {})
    machine, commits = sample.machine, sample.history(other_native(), other_python())
    sample.build(commits[0])
    (good,) = machine.home.glob("runs/*/run.json")
    good.write_text(good.read_text().replace(json.loads(good.read_text())["image"]["toolchain"], "0" * 64))
    machine.configure(build={"env": {"CXX": "c++ -Dindex_t=+"}})
    machine.run("build", "--engine=host", "--sha", commits[-1], code=1)
    state = machine.home / "cache/builds/sample-host/cache/tree.json"
    state.write_text(state.read_text().replace('"key": "', '"key": "another'))
    before = state.read_bytes()
    assert machine.inspect("triage")["toolchain_changed"]
    assert answers(machine.run("bisect", "--json"), commits) == [("environment", [])]
    assert state.read_bytes() == before


def test_a_fault_of_the_host_is_no_verdict_and_a_budget_is_kept(cmake):
    commits = cmake.history(comment(), moved_down(), BREAK, moved_down(), moved_down())
    cmake.fault.write_text('case "$*" in *a.cpp) echo "cc1plus: out of memory allocating 8 bytes"; exit 1; esac')
    assert cmake.bisect(commits, "--build", code=3).json["results"] == []
    cmake.fault.unlink()
    assert cmake.bisect(commits, "--build", "--max-compiles=0", code=4).json["probes"] == 0
    rounds = [cmake.bisect(commits, "--build", "--max-compiles=1", code=None) for _ in range(3)]
    assert [(done.json["compiles"], done.json["out_of_budget"]) for done in rounds] == [
        (1, True),
        (1, True),
        (1, False),
    ]
    assert answers(rounds[-1], commits) == [("culprit", [3])]


def test_an_interrupted_search_goes_on_from_the_part_that_failed(cmake):
    commits, machine = cmake.history(comment(), BREAK, comment()), cmake.machine
    waiting = machine.path / "waiting"
    cmake.fault.write_text(f'case "$last" in *a.cpp) grep -q missing "$last" || {{ touch {waiting}; sleep 60; }}; esac')
    with machine.started(*TORCHREPRO, "bisect", *machine.options, *cmake.arguments(commits, "--build")) as process:
        wait_for(waiting.exists)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), machine.records()[-1]["conclusion"]) == (130, "cancelled")
    cmake.fault.unlink()
    done = cmake.bisect(commits, "--build")
    assert (answers(done, commits), done.json["probes"]) == ([("culprit", [2])], 9)


def test_a_night_that_does_not_compile_leads_with_its_commit_and_its_error(new_machine, upstream):
    sample = bisector(new_machine, upstream, {})
    machine, night = sample.machine, ("nightly", "--engine=host", "--categories=cpu", "--sha")
    commits = sample.history(other_native(), {BROKEN: "int x = undeclared;\n"}, other_python())
    sample.build(commits[0])
    machine.run(*night, commits[-1], code=1)
    triage = machine.inspect("triage")
    assert ([one["suspects"] for one in triage["new"]], triage["against_sha"]) == ([[commits[2]]], commits[0])
    assert "int x = undeclared;" in machine.run("triage", commits[-1]).stdout
    assert machine.inspect("bisect", "--dry-run")["estimates"][0]["commits"] == 3
    assert "It has not been bisected." in Path(machine.inspect("report")["markdown"]).read_text()
    assert answers(machine.run("investigate", "--json"), commits) == [("culprit", [2])]
    assert machine.inspect("investigate")["probes"] == 0

    with serve_github() as github:
        machine.env |= github.env
        report = machine.inspect("report", "--file-issues", REPOSITORY)
        machine.run("history", "--output", machine.path / "site")
        pages = [report["markdown"], report["html"], *report["drafts"], *machine.path.glob("site/*/*/report.html")]
        for text in [*(Path(page).read_text() for page in pages), github.issues[0]["body"]]:
            assert 0 < text.index(commits[2][:12]) < text.index("int x = undeclared;")
        assert (len(pages), github.issues[0]["title"][:15]) == (4, "The build fails")
        record = sample.machine.inspect("build", "--engine=host", "--sha", upstream.commit({BROKEN: None}))
        assert [one["action"] for one in machine.inspect("report", "--file-issues", REPOSITORY)["issues"]] == ["closed"]
    assert [step["outcome"] for step in record["steps"]] == ["passed"] * 3


def test_a_torch_that_does_not_import_takes_one_wheel(new_machine, upstream):
    sample = bisector(new_machine, upstream, {})
    commits = sample.history(other_python(), {"torch/nn/functional.py": "raise OSError('no')\n"}, other_python())
    done = sample.bisect(commits, "--build")
    assert (answers(done, commits), "OSError: no" in result(done)["message"]) == ([("culprit", [2])], True)
    names = [step["name"].split()[0] for step in sample.machine.records()[-1]["steps"]]
    assert names.count("build") == 2  # The compile, which passed, and the wheel.


def test_what_has_no_build_is_refused(machine, sample):
    ends = ("--build", "--good", sample.nights[-2], "--bad", sample.nights[-1])
    assert "is for tests" in machine.run("bisect", *ends, "--test", "test_x", code=2).stderr
    machine.configure(wheel={"index": "http://127.0.0.1:9/whl/nightly/cpu"})
    assert "no build to bisect" in machine.run("bisect", *ends, code=2).stderr


NINJA = """rule cxx
  command = c++ -fdiagnostics-color=always -MD -MT $out -MF $out.d -o $out -c $in
build a.o: cxx /pytorch/c10/a.cpp
build b.o: cxx /pytorch/c10/b.cpp
"""


def test_in_containers_commits_are_mounted_over_a_tree_that_stays_as_it_is(podman, new_machine, upstream):
    shutil.copy(shutil.which("ninja") or lacking("ninja is not installed"), upstream.path / "tools/ninja")
    script = "mkdir -p build; cp rules.ninja build/build.ninja; touch build/CMakeCache.txt; ninja -C build"
    env = {"PATH": "/opt/venv/bin:/usr/bin:/pytorch/tools", "MAX_JOBS": "2"}
    made = bisector(
        new_machine, upstream, FILES | {"rules.ninja": NINJA}, "podman", command=["sh", "-ec", script], env=env
    )
    commits = made.history(comment(), {"c10/shared.h": "\n"}, comment(), moved_down())
    done = made.bisect(commits, "--build")
    assert answers(done, commits) == [("culprit", [2])]
    steps = json.loads(Path(done.json["path"], "run.json").read_text())["steps"]
    moves = [step["name"] for step in steps if step["name"].startswith(("build", "prepare"))]
    assert (moves, runs_at(done, commits[1])) == ([f"build {commits[-1][:12]}"] * 2, (0, 5))  # One guides.
    assert (made.machine.home / "cache/builds/sample-podman/tree/c10/shared.h").read_text() == "\n"
