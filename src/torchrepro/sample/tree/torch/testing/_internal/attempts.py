"""Run one test once, and say how it went."""

import sys
import time
import traceback
import unittest
from collections import namedtuple

Attempt = namedtuple("Attempt", ["verdict", "message", "details", "seconds"], defaults=["", "", 0.0])


class Exit(KeyboardInterrupt):
    """Stands for pytest.exit: it ends the session with this code, and the report is still written."""

    def __init__(self, returncode):
        self.returncode = returncode


def _from_error(error):
    if isinstance(error, unittest.SkipTest):
        return Attempt("SKIPPED", str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if "/unittest/" not in frame.filename]
    return Attempt("FAILED", "".join(report.format_exception_only()).strip(), "".join(report.format()).strip())


class _Result(unittest.TestResult):
    attempt = Attempt("PASSED")

    def addError(self, test, err):
        if self.attempt.verdict != "FAILED":
            self.attempt = _from_error(err[1])

    addFailure = addError

    def addSubTest(self, test, subtest, err):
        if err:
            self.addError(test, err)

    def addSkip(self, test, reason):
        if self.attempt.verdict != "FAILED":
            self.attempt = Attempt("SKIPPED", reason)

    def addExpectedFailure(self, test, err):
        self.attempt = Attempt("XFAIL")

    def addUnexpectedSuccess(self, test):
        self.attempt = Attempt("FAILED", "Unexpected success", "Unexpected success")


class Fixtures:
    """Sets each module and class up before its first test, and tears them all down at the end."""

    def __init__(self):
        self._ready = []

    def prepare(self, cls):
        if getattr(cls, "__unittest_skip__", False):
            return
        for owner, scope in ((sys.modules[cls.__module__], "Module"), (cls, "Class")):
            if (owner, scope) not in self._ready:
                getattr(owner, f"setUp{scope}", lambda: None)()
                self._ready.append((owner, scope))

    def close(self):
        for owner, scope in reversed(self._ready):
            getattr(owner, f"tearDown{scope}", lambda: None)()


def attempt(cls, name, fixtures):
    started = time.perf_counter()
    result = _Result()
    try:
        fixtures.prepare(cls)
    except Exception as error:
        result.attempt = _from_error(error)
    else:
        cls(name).run(result)
    return result.attempt._replace(seconds=time.perf_counter() - started)
