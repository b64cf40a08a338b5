"""Guess which test files run_test.py accepts, from the source of discover_tests.py, without running it."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from torchrepro.model.testid import test_name

DISCOVER = "tools/testing/discover_tests.py"


def _lists(source: bytes) -> dict[str, list[str]]:
    """Find the lists of strings that the source passes as keyword arguments, by keyword."""
    lists = {}
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.keyword) and node.arg and isinstance(node.value, ast.List):
                constants = (item.value for item in node.value.elts if isinstance(item, ast.Constant))
                lists[node.arg] = [value for value in constants if isinstance(value, str)]
    return lists


def likely_tests(paths: Iterable[str], discover_tests: bytes) -> set[str]:
    """Return the names that run_test.py probably accepts, in a tree with these paths."""
    lists = _lists(discover_tests)
    names = {test_name(path) for path in paths if path.startswith("test/") and PurePosixPath(path).match("test_*.py")}
    names = {name for name in names if not name.startswith(tuple(lists.get("blocklisted_patterns", ())))}
    return names - set(lists.get("blocklisted_tests", ())) | set(lists.get("extra_tests", ()))
