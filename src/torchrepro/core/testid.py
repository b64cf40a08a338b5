"""The names of test files and test cases."""


def test_name(text: str) -> str:
    """`test/test_nn.py` and `test_nn` both mean what run_test.py calls `test_nn`."""
    return text.removeprefix("./").removeprefix("test/").removesuffix(".py")


def file_id(name: str) -> str:
    return f"test/{name}.py"


def case_id(node_id: str) -> str:
    """pytest prints paths from the checkout's root or from test/, depending on the message."""
    file, separator, rest = node_id.partition("::")
    return file_id(test_name(file)) + separator + rest
