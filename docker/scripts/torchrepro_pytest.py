"""Runs an external suite: pytest, with this file as a plugin that writes each event down before the next can crash.

Arguments: the file of events, a path or one node id, and pytest's own.
"""

import json
import os
import subprocess
import sys
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

LAYER = Path.cwd().parent / "torchrepro" / "layer"
EVENTS = os.environ.pop("TORCHREPRO_EVENTS", None)  # Taken, so that xdist's workers do not write each event again.


def write(kind: str, **fields: object) -> None:
    if EVENTS:
        with Path(EVENTS).open("a", encoding="utf-8", errors="replace") as file:
            file.write(json.dumps({"kind": kind, **fields}, ensure_ascii=False) + "\n")


def write_failure(report: Any) -> None:
    details = report.longreprtext
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else details.strip().rpartition("\n")[2]
    seconds = getattr(report, "duration", 0)
    write("failed", test=report.nodeid, seconds=seconds, message=message[:2000], details=details[-6000:])


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests() -> Generator[None, Any, None]:
    """pytest ends as it does on a wrong option if a conftest.py raises. In a project, that is its own failure."""
    outcome = yield
    is_project = (LAYER / "made").is_dir()
    if is_project and outcome.excinfo and type(error := outcome.excinfo[1]).__name__ == "ConftestImportFailure":
        cause = error.__cause__ or error
        details = "".join(traceback.format_exception(type(cause), cause, cause.__traceback__))
        message = "".join(traceback.format_exception_only(type(cause), cause)[-1:]).strip()
        fail_as_a_whole(message, details)


def fail_as_a_whole(message: str, details: str) -> None:
    write("failed", message=message[:2000], details=details[-6000:])
    write("finished")
    os.environ["TORCHREPRO_FAILED"] = "1"


def pytest_collection_modifyitems(items: list[Any]) -> None:
    # pytest cannot find a node id on its command line if the test's own name holds `::`.
    if only := os.environ.get("TORCHREPRO_ONLY"):
        items[:] = [item for item in items if item.nodeid == only]


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        write_failure(report)


def pytest_collection_finish(session: Any) -> None:
    write("collected", count=len(session.items))


def pytest_runtest_logstart(nodeid: str) -> None:
    write("start", test=nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if report.outcome in ("failed", "rerun"):
        write_failure(report)
    elif report.when == "call":
        write(report.outcome, test=report.nodeid, seconds=report.duration, xfail=hasattr(report, "wasxfail"))


def pytest_runtest_logfinish(nodeid: str) -> None:
    write("end", test=nodeid)


def pytest_sessionfinish(session: Any) -> None:
    write("finished", count=session.testscollected)


def fail_if_unbuilt(events: str) -> None:
    """A project that does not build fails as a whole, with its build's error. See project.py."""
    global EVENTS
    if (LAYER / "unbuilt").exists():
        command = [sys.executable, "-B", str(LAYER / "scripts" / "project.py"), "again"]
        output = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", errors="replace").stdout.strip()
        print(output)
        EVENTS = events
        fail_as_a_whole(output.rpartition("\n")[2], output)
        sys.exit(1)


if __name__ == "__main__":
    os.environ["TORCHREPRO_EVENTS"], target, *arguments = sys.argv[1:]
    fail_if_unbuilt(sys.argv[1])
    path, is_case, _ = target.partition("::")
    os.environ["TORCHREPRO_ONLY"] = target if is_case else ""
    ours = ["-p", Path(__file__).stem, f"--rootdir={Path.cwd()}", "--continue-on-collection-errors"]
    paths = [] if path == "." else [f"./{path}"]  # With none, pytest takes the project's own `testpaths`.
    sys.path.append(str(Path.cwd()))  # For a project that is no package.
    code = pytest.main([*paths, *ours, "-p", "torchrepro_progress", *arguments])
    sys.exit(1 if os.environ.get("TORCHREPRO_FAILED") else code)
