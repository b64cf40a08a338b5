"""Runs an external suite: pytest, with this file as a plugin that writes each event down before the next can crash.

Arguments: the file of events, a path or one node id, and pytest's own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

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
    layer = Path.cwd().parent / "torchrepro" / "layer"
    if (layer / "unbuilt").exists():
        command = [sys.executable, "-B", str(layer / "scripts" / "project.py"), "again"]
        output = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", errors="replace").stdout.strip()
        print(output)
        EVENTS = events
        write("failed", message=output.rpartition("\n")[2][:2000], details=output[-6000:])
        write("finished")
        sys.exit(1)


if __name__ == "__main__":
    os.environ["TORCHREPRO_EVENTS"], target, *arguments = sys.argv[1:]
    fail_if_unbuilt(sys.argv[1])
    path, is_case, _ = target.partition("::")
    os.environ["TORCHREPRO_ONLY"] = target if is_case else ""
    ours = ["-p", Path(__file__).stem, f"--rootdir={Path.cwd()}", "--continue-on-collection-errors"]
    paths = [] if path == "." else [f"./{path}"]  # With none, pytest takes the project's own `testpaths`.
    sys.path.append(str(Path.cwd()))  # For a project that is no package.
    sys.exit(pytest.main([*paths, *ours, "-p", "torchrepro_progress", *arguments]))
