"""Read which tests a commit's files define from their source, without running them."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from torchrepro.model.testid import file_id
from torchrepro.upstream.discovery import DISCOVER, likely_tests
from torchrepro.upstream.mirror import Mirror

_ADDS_PARAMETERS = re.compile(rb"(?<!mark\.)paramet|ops$|modules$|optims$|dtypes", re.IGNORECASE)
_STARTS_TESTS = re.compile(rb"\b(run_tests|unittest\.main|pytest\.main)\(")


@dataclass(frozen=True)
class SourceTest:
    """A test as it is written. Its id may have more: TestFoo.test_bar gives TestFooCUDA::test_bar_cuda_float32."""

    file: str  # The one that runs it.
    owner: str  # Its class. Empty for a plain function.
    name: str
    for_each_device: bool
    has_parameters: bool = field(default=False, compare=False)  # They add to its name, as a dtype does.

    def device_in(self, class_name: str) -> str | None:
        """Return the device in a class's name, or "" for a test without devices. None means another test's class."""
        suffix = class_name.removeprefix(self.owner)
        if not class_name.startswith(self.owner) or bool(suffix) != self.for_each_device:
            return None
        return suffix.lower() if re.fullmatch("[A-Z0-9]*", suffix) else None

    def may_generate(self, function: str) -> bool:
        """Tell whether this test, with a device or parameters, could have that function name."""
        return function == self.name or function.startswith((f"{self.name}_", f"{self.name}["))


class _Function(NamedTuple):
    body: str
    has_parameters: bool


@dataclass
class SourceModule:
    """What one file defines and imports."""

    functions: dict[str, dict[str, _Function]] = field(default_factory=dict)  # By class and name.
    bases: dict[str, list[str]] = field(default_factory=dict)
    imports: dict[str, tuple[str, str]] = field(default_factory=dict)  # The module and the name there, by name here.
    for_each_device: set[str] = field(default_factory=set)
    copies: set[str] = field(default_factory=set)  # Classes whose tests come from a template, with a suffix.


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the statements of a body, including those under `if`, `try` and `with`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _statements(ast.iter_child_nodes(node))
        else:
            yield node


def _tests_among(body: Iterable[ast.AST], lines: list[bytes]) -> dict[str, _Function]:
    """Collect a body's test functions by name. Their text has no comments, indentation or empty lines."""
    tests = {}
    for node in _statements(body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            first, *others = lines[node.body[0].lineno - 1 : node.end_lineno]
            kept = (line.strip() for line in (first[node.body[0].col_offset :], *others))
            text = b"\n".join(line for line in kept if line[:1] not in b"#").decode(errors="replace")
            decorators = (lines[one.lineno - 1].partition(b"(")[0] for one in node.decorator_list)
            tests[node.name] = _Function(text, any(map(_ADDS_PARAMETERS.search, decorators)))
    return tests


@lru_cache(256)
def _parse(source: bytes) -> SourceModule:
    module, lines, body = SourceModule(), source.splitlines(), []
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        body = ast.parse(source).body
    module.functions[""] = _tests_among(body, lines)
    for node in _statements(body):
        match node:
            case ast.ClassDef(name=name):
                module.functions[name] = _tests_among(node.body, lines)
                module.bases[name] = [base.id for base in node.bases if isinstance(base, ast.Name)]
            case ast.ImportFrom(module=str(origin)):
                module.imports |= {alias.asname or alias.name: (origin, alias.name) for alias in node.names}
            case ast.Expr(ast.Call(ast.Name(called) | ast.Attribute(attr=called), [ast.Name(first), *others])):
                if called == "instantiate_device_type_tests":
                    module.for_each_device.add(first)
                elif called == "copy_tests" and others and isinstance(others[0], ast.Name):  # Inductor's templates.
                    module.bases.setdefault(others[0].id, []).append(first)
                    module.copies.add(others[0].id)
    return module


@dataclass
class SourceTree:
    """The Python files under one commit's test/."""

    mirror: Mirror
    sha: str
    _sources: dict[str, bytes] = field(default_factory=dict)

    @cached_property
    def blobs(self) -> dict[str, str]:
        """The object id of each file, by path."""
        entries = self.mirror.git("ls-tree", "-r", "-z", self.sha, "--", "test", DISCOVER).split("\0")
        files = (entry for entry in entries if entry.startswith("100") and entry.endswith(".py"))
        return {entry.partition("\t")[2]: entry.split()[2] for entry in files}

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        """Read those of the files that exist. Name all that are needed, since each call may ask the upstream."""
        present = [path for path in paths if path in self.blobs]
        unread = [path for path in present if path not in self._sources]
        contents = self.mirror.blobs([self.blobs[path] for path in unread])
        self._sources |= {path: contents[self.blobs[path]] for path in unread}
        return {path: self._sources[path] for path in present}

    @cached_property
    def _accepted(self) -> set[str]:
        return set(map(file_id, likely_tests(self.blobs, self.read([DISCOVER]).get(DISCOVER, b""))))

    def runs_itself(self, file: str) -> bool:
        """Tell whether the file can be run.

        If not, its classes run where they are imported, as jit/'s in test_jit.py.
        """
        return file in self._accepted and bool(_STARTS_TESTS.search(self.read([file]).get(file, b"")))

    def _module(self, file: str) -> SourceModule:
        return _parse(self.read([file]).get(file, b""))

    def _imported_file(self, file: str, module: str) -> str | None:
        places = (f"{folder}/{module.replace('.', '/')}.py" for folder in PurePosixPath(file).parents[:-1])
        return next((path for path in places if path in self.blobs and path != file), None)

    def imported_files(self, file: str) -> set[str]:
        modules = {module for module, _ in self._module(file).imports.values()}
        return {path for module in modules if (path := self._imported_file(file, module))}

    def _members(self, file: str, owner: str, depth: int = 20) -> tuple[dict[str, _Function], bool]:
        """Return a class's own and inherited tests, and whether the class is instantiated for each device."""
        module = self._module(file)
        members: dict[str, _Function] = {}
        for_each_device = owner in module.for_each_device
        if not depth:  # Bases or imports go round in a circle.
            return members, False
        if owner not in module.functions and owner in module.imports:
            origin, name = module.imports[owner]
            if path := self._imported_file(file, origin):
                members, there = self._members(path, name, depth - 1)
                for_each_device |= there
        for base in reversed(module.bases.get(owner, ())):
            if base != owner:
                inherited, _ = self._members(file, base, depth - 1)
                members |= inherited
        return members | module.functions.get(owner, {}), for_each_device

    def tests(self, file: str, class_name: str | None = None) -> dict[SourceTest, str]:
        """Return each test of the file, with its body. With `class_name`, only those that may be in that class."""
        module, tests = self._module(file), dict[SourceTest, str]()
        if class_name is None:
            self.read(self.imported_files(file))
        for owner in dict.fromkeys((*module.functions, *module.imports)):
            if class_name is None or class_name.startswith(owner):
                members, for_each_device = self._members(file, owner)
                for name, (body, has_parameters) in members.items():
                    test = SourceTest(file, owner, name, for_each_device, has_parameters or owner in module.copies)
                    tests[test] = body
        return tests

    def definition(self, file: str, class_name: str, function: str) -> SourceTest | None:
        """Find the test that generates an id: test_add_out_cpu comes from test_add_out rather than from test_add."""
        tests = self.tests(file, class_name)
        fitting = (test for test in tests if test.device_in(class_name) is not None and test.may_generate(function))
        return max(fitting, key=lambda test: len(test.name), default=None)
