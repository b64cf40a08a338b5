"""A pytest plugin for PyTorch's test files: beside its XML report, each process keeps a line on how far it has got.

The log cannot say that, because the pieces of a file cut each other's lines, and a crash leaves no XML.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any

_PID = os.getpid()
_state: dict[str, object] = {}
_path = ""


def _save(**changes: object) -> None:
    if not _path or os.getpid() != _PID:  # A child that a test forked can fall back into pytest.
        return
    _state.update(changes)
    # One write over the last, so that a kill never finds the file empty. It stays closed while a test runs.
    with suppress(OSError):
        descriptor = os.open(_path, os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            os.write(descriptor, f"{json.dumps(_state)}\n".encode())
        finally:
            os.close(descriptor)


def pytest_sessionstart(session: Any) -> None:
    global _path
    options = vars(session.config.option)
    if options.get("xmlpath_reruns") and not hasattr(session.config, "workerinput"):
        _path = os.path.abspath(options["xmlpath_reruns"]) + ".progress"  # noqa: PTH100 - a test may change directory
    _save(
        started=time.time_ns(),
        piece=options.get("stepcurrent") or "",
        shares_log=(options.get("num_shards") or 1) > 1,
        retry=bool(options.get("run_single")),
        resumed=bool(options.get("stepcurrent_skip")),
    )


def pytest_collection_finish(session: Any) -> None:
    global _path
    # `--subprocess` lists a file's tests first, with no report, and takes an error there for an empty list.
    if vars(session.config.option).get("collectonly") and session.testsfailed and not _path:
        _path = os.path.abspath(f"test-reports/listing-{_PID}.xml.progress")  # noqa: PTH100
        _save(started=time.time_ns(), piece=_path)
    _save(collected=len(session.items), last=session.items[-1].nodeid if session.items else "")


def pytest_runtest_logstart(nodeid: str) -> None:
    _save(test=nodeid, running=True)


def pytest_runtest_logfinish() -> None:
    _save(running=False)
