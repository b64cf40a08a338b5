"""Refuse a Python script that would pass because it runs nothing."""

import ast
import shlex
from pathlib import Path

from torchrepro.util.errors import UsageError

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_RUNNERS = {"main", "run_tests", "__name__", "globals", "TextTestRunner"}


def _is_test(node: ast.stmt) -> bool:
    members = node.body if isinstance(node, ast.ClassDef) else [node]
    return any(isinstance(member, _FUNCTIONS) and member.name.startswith("test_") for member in members)


def refuse_if_idle(script: Path, given: str) -> None:
    try:
        module = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):  # It may be for a newer Python, and that will say so.
        return
    if not module.body:
        raise UsageError(f"{script.name} has no code.", "Save the script, and try again.")
    tests = {node.name for node in module.body if isinstance(node, (ast.ClassDef, *_FUNCTIONS)) and _is_test(node)}
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(module)}
    if tests and used.isdisjoint(tests | _RUNNERS):
        command = shlex.quote(f"pytest {shlex.quote(script.name)}")
        raise UsageError(
            f"{script.name} defines tests, and never runs them.",
            f"In its place, give: --command {command} --file {shlex.quote(given)} --pip pytest",
        )
