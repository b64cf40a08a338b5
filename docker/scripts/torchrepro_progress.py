"""A pytest plugin for PyTorch's test files: beside its XML report, each process keeps a line on how far it has got.

The log cannot say that, because the pieces of a file cut each other's lines, and a crash leaves no XML.

It also puts a failed subtest's parameters in front of its message, since no XML has them. External suites load it for
that alone.
"""

import json
import os
import sys
import time
import unittest
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_PID = os.getpid()
_state: dict[str, object] = {}
_path = ""
_plain_subtest = unittest.TestCase.subTest
_left_subtests: list[tuple[BaseException, str]] = []  # Each that an exception has left, the innermost first.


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
    # Before pytest 9 and without pytest-subtests, a subtest's exception ends its test, and nothing else describes it.
    cases = sys.modules.get("_pytest.unittest")
    if cases and not hasattr(cases.TestCaseFunction, "addSubTest"):
        setattr(unittest.TestCase, "subTest", _watched_subtest)  # noqa: B010 - mypy refuses to assign to a method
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


@contextmanager
def _watched_subtest(test: unittest.TestCase, /, *words: Any, **parameters: Any) -> Iterator[None]:
    try:
        with _plain_subtest(test, *words, **parameters):
            yield
    except BaseException as error:
        with suppress(Exception):  # A parameter's repr may raise.
            values = ", ".join(f"{name}={value!r}" for name, value in parameters.items())
            _left_subtests.append((error, " ".join([*(f"[{word}]" for word in words), values and f"({values})"])))
        raise


def _name_subtest(report: Any, subtest: str) -> None:
    """Start the message as results/subtests.py reads it. It is cut between words: half a secret would not be masked."""
    crash = getattr(report.longrepr, "reprcrash", None)
    subtest = " ".join(subtest.split()).replace("failed:", "failed")
    if crash and subtest and not crash.message.startswith("Subtest "):  # Under xdist, a report comes by twice.
        shown = subtest if len(subtest) <= 100 else f"{subtest[:100].rpartition(' ')[0]} ...".lstrip()
        crash.message = f"Subtest {shown} failed: {crash.message}"


def pytest_runtest_makereport(call: Any) -> Generator[None, Any, None]:
    outcome = yield
    own = [subtest for error, subtest in _left_subtests if call.excinfo and error is call.excinfo.value]
    _left_subtests.clear()
    if own:
        _name_subtest(outcome.get_result(), " ".join(reversed(own)))


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and hasattr(report, "context"):
        with suppress(Exception):  # The same goes for the reprs in its title.
            _name_subtest(report, report.head_line[len(report.location[2]) :])


# This is what pytest.hookimpl sets, and the sample has no pytest. The message must change before the XML is written.
vars(pytest_runtest_makereport)["pytest_impl"] = {"hookwrapper": True}
vars(pytest_runtest_logreport)["pytest_impl"] = {"tryfirst": True}
