"""Pick the exception out of a traceback, as Python or pytest prints it."""

import re

_EXCEPTION = re.compile(
    r"^(?:E +)?((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$"
    # Under a frame, any class will do.
    r"|^ {2}.*\n((?:[\w<>]+\.)*[A-Z]\w*[a-z]\w*: .*)$",
    re.MULTILINE,
)
# What PyTorch's harness raises after the real exception.
_AFTERMATH = re.compile(r"RuntimeError: .* failed!|FileNotFoundError: .*test-reports.*\.xml")


def last_exception(text: str) -> str:
    """Return the first line of the last exception in the text, or an empty string."""
    lines = (match[1] or match[2] for match in _EXCEPTION.finditer(text))
    return next((line for line in reversed(list(lines)) if not _AFTERMATH.match(line)), "")
