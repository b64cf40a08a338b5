"""Test ids, in pytest's form: `test/test_nn.py::TestNN::test_add[param]`, or a file's path alone.

Only this module splits an id at `::` or joins one. An id is stored and passed around as a string, and `TestId` takes
one apart. `is_case`, `file_of` and `case_of` build no object, for loops over all the cases of a run.
"""

import re
from typing import Self

from msgspec import Struct

SEPARATOR = "::"
EXTERNAL = "suite/"  # Starts the id of each test from another repository.
_FILE = r"(?:\./)?\w[\w/-]*(?:\.py)?"
_NODE = re.compile(rf"{_FILE}(?:::[^\x00-\x1f]+)?")
_PASTED = re.compile(rf"(?:\w+=\S*\s+)*python3?\s+({_FILE})\s+(\w+)\.(\S+)")


class TestId(Struct, frozen=True, gc=False):
    """The parts of an id. The examples are for `test/test_nn.py::Outer::Inner::test_add[aten::add]`."""

    __test__ = False  # Or pytest would collect it.

    file: str  # test/test_nn.py
    classes: tuple[str, ...] = ()  # Outer, Inner
    function: str = ""  # test_add. Empty in the id of a file.
    parameters: str = ""  # [aten::add]

    @classmethod
    def parse(cls, text: str) -> Self:
        file, _, case = text.partition(SEPARATOR)
        path, bracket, parameters = case.partition("[")  # Parameters may hold anything, even the separator.
        *classes, function = path.split(SEPARATOR)
        return cls(file, tuple(classes), function, bracket + parameters)

    def __str__(self) -> str:
        return join_id(self.file, *self.parts)

    @property
    def module(self) -> str:
        """Return what run_test.py calls the file: `test_nn`."""
        return test_name(self.file)

    @property
    def owner(self) -> str:
        """Return the class, with those around it: `Outer::Inner`."""
        return join_id(*self.classes)

    @property
    def name(self) -> str:
        """Return the function with its parameters: `test_add[aten::add]`."""
        return self.function + self.parameters

    @property
    def parts(self) -> tuple[str, ...]:
        """Return the classes and then the name. A file has none."""
        return tuple(filter(None, (*self.classes, self.name)))

    @property
    def case(self) -> str:
        """Return the id without its file: `Outer::Inner::test_add[aten::add]`."""
        return join_id(*self.parts)

    @property
    def dotted(self) -> str:
        """Return the case as unittest writes it: `Outer.Inner.test_add[aten::add]`."""
        return ".".join(self.parts)

    @property
    def label(self) -> str:
        """Return a short name to show: that of the case, or else the file's path."""
        return self.name or self.file

    def as_junit(self) -> tuple[str, str]:
        """Return JUnit's `classname` and `name`. The first has the file and the outermost class."""
        return join_id(self.file, *self.classes[:1]), join_id(*self.classes[1:], self.name)


def join_id(*parts: str) -> str:
    """Make an id from a file, classes and a name, leaving out those that are empty."""
    return SEPARATOR.join(filter(None, parts) if "" in parts else parts)


def is_case(test: str) -> bool:
    """Tell whether the id names something inside a file, and not the whole file."""
    return SEPARATOR in test


def file_of(test: str) -> str:
    return test.partition(SEPARATOR)[0]


def case_of(test: str) -> str:
    """Return the id without its file."""
    return test.partition(SEPARATOR)[2]


def test_name(text: str) -> str:
    """Return what run_test.py calls a file: `test_nn`, for both `test/test_nn.py` and `test_nn`."""
    return text.removeprefix("./").removeprefix("test/").removesuffix(".py")


def file_id(name: str) -> str:
    """Return the id of the file that run_test.py calls `name`."""
    return f"test/{name}.py"


def case_id(node_id: str) -> str:
    """Normalise an id from pytest, which prints paths from the checkout's root or from test/."""
    file, separator, rest = node_id.partition(SEPARATOR)
    return file_id(test_name(file)) + separator + rest


def parse_test_id(text: str) -> str:
    """Read a pytest id, with or without test/ and .py, or the command that PyTorch prints with a failure."""
    if text.startswith(EXTERNAL) and text.isprintable():
        return text
    if pasted := _PASTED.fullmatch(text.strip()):
        return case_id(join_id(*pasted.groups()))
    if _NODE.fullmatch(text.strip()) and len(text) < 2000:
        return case_id(text.strip())
    raise ValueError("expected a test such as test/test_nn.py::Class::test_name")
