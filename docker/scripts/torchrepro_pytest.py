"""Runs an external suite: pytest, with this file as a plugin that writes each event down before the next can crash.

Arguments: the file of events, a path or one node id, and pytest's own.
"""

import json
import os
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


if __name__ == "__main__":
    os.environ["TORCHREPRO_EVENTS"], target, *arguments = sys.argv[1:]
    path, is_case, _ = target.partition("::")
    os.environ["TORCHREPRO_ONLY"] = target if is_case else ""
    ours = ["-p", Path(__file__).stem, f"--rootdir={Path.cwd()}", "--continue-on-collection-errors"]
    sys.exit(pytest.main([f"./{path}", *ours, "-p", "torchrepro_progress", *arguments]))
