"""The base class and the entry point of every test file."""

import functools
import json
import math
import os
import re
import sys
import unittest
import warnings
from pathlib import Path

import torch
from torch.testing._internal import options, runner


@functools.cache
def _disabled_tests():
    name = os.environ.get("DISABLED_TESTS_FILE")
    if not name:
        return {}
    if not Path(name).is_file():
        warnings.warn(f"DISABLED_TESTS_FILE does not exist: {name}", stacklevel=1)
        return {}
    return json.loads(Path(name).read_text())


class TestCase(unittest.TestCase):
    def setUp(self):
        names = {self._testMethodName, re.sub(r"_(cpu|cuda)$", "", self._testMethodName)}
        for key, (url, platforms) in _disabled_tests().items():
            match = re.fullmatch(r"(\S+) \((?:.*\.)?(\w+)\)", key)
            named = match and match[1] in names and type(self).__name__.startswith(match[2])
            if named and (not platforms or sys.platform in platforms):
                self.skipTest(f"Test is disabled by {url}")

    def _callTestMethod(self, method):
        try:
            super()._callTestMethod(method)
        except unittest.SkipTest:
            raise
        except Exception as error:
            if os.environ.get("PYTORCH_PRINT_REPRO_ON_FAILURE") != "0":
                error.add_note(
                    "\nTo execute this test, run the following from the base repo dir:\n"
                    f"    python test/{runner.main_file()} {type(self).__name__}.{self._testMethodName}\n\n"
                    "This message can be suppressed by setting PYTORCH_PRINT_REPRO_ON_FAILURE=0"
                )
            raise

    def assertEqual(self, first, second, msg=None):
        """Tensors are equal when their shapes match and their values are close."""
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            super().assertEqual(first, second, msg)
        elif first.shape != second.shape or not all(map(_close, first.values, second.values)):
            self.fail(msg or f"Tensors are not close: {first} and {second}")


def _close(first, second):
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)


def run_tests():
    if "--use-pytest" in sys.argv:
        sys.exit(runner.run(sys.modules["__main__"], options.parse(sys.argv[1:])))
    unittest.main()
