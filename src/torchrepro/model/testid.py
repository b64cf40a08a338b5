"""The names of test files and test cases."""

import re

EXTERNAL = "suite/"  # Starts the id of each test from another repository.
_FILE = r"(?:\./)?\w[\w/-]*(?:\.py)?"
_NODE = re.compile(rf"{_FILE}(?:::[^\x00-\x1f]+)?")
_PASTED = re.compile(rf"(?:\w+=\S*\s+)*python3?\s+({_FILE})\s+(\w+)\.(\S+)")


def test_name(text: str) -> str:
    """`test/test_nn.py` and `test_nn` both mean what run_test.py calls `test_nn`."""
    return text.removeprefix("./").removeprefix("test/").removesuffix(".py")


def file_id(name: str) -> str:
    return f"test/{name}.py"


def case_id(node_id: str) -> str:
    """pytest prints paths from the checkout's root or from test/, depending on the message."""
    file, separator, rest = node_id.partition("::")
    return file_id(test_name(file)) + separator + rest


def parse_test_id(text: str) -> str:
    """From a pytest id, with or without test/ and .py, or from the command that PyTorch prints with a failure."""
    if text.startswith(EXTERNAL) and text.isprintable():
        return text
    if pasted := _PASTED.fullmatch(text.strip()):
        return case_id("::".join(pasted.groups()))
    if _NODE.fullmatch(text.strip()) and len(text) < 2000:
        return case_id(text.strip())
    raise ValueError("expected a test such as test/test_nn.py::Class::test_name")
