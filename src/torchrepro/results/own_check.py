"""Read the output of a user's own check: what --bad-if matches, a package that it lacks, and whether it tested."""

import re
from typing import BinaryIO

from torchrepro.util.text import first_line, printable

_BLOCK = 2**24
# A traceback or a warning quotes the script, which has the very words that it would print.
_QUOTED_SOURCE = re.compile(
    r'^(.*File ".*", line \d+.*\n)(?:(?:\[rank\d+\]: )?[ |]{4}.*\n)+|^(\S+:\d+: \w*Warning: .*\n) {2}.*\n', re.M
)
_MISSING = re.compile(
    r'File "(?P<file>[^"]*)", line .*\n(?:.*  .*\n){0,8}?'
    r".*ModuleNotFoundError: No module named '(?P<module>\w+)'\s*\Z"
)
# How unittest and pytest end when every test was skipped. Before Python 3.12, unittest passes with no tests too.
_NO_TEST = re.compile(
    r"^Ran (?:(\d+) tests? in .*\s+OK \(skipped=\1\)|0 tests in .*\s+OK.*)\s*\Z"
    r"|^(?:=+ )?\d+ skipped(?:, \d+ (?:deselected|warnings?))* in [\d.]+s.*\s*\Z",
    re.MULTILINE,
)
_TESTED = re.compile(r"^OK$|\b\d+ passed\b", re.MULTILINE)
_OF_TORCH = ("torch", "torchgen", "functorch")


def line_matching(log: BinaryIO, pattern: str) -> str | None:
    """Return the first line of the output at which the pattern matches, or None."""
    log.seek(0)
    while block := log.read(_BLOCK) + log.readline(_BLOCK):
        text = _QUOTED_SOURCE.sub(r"\1\2", printable(block.decode(errors="replace")))
        if found := re.search(pattern, text, re.MULTILINE):
            return first_line(text[text.rfind("\n", 0, found.start()) + 1 :])
    return None


def skipped_every_test(output: str) -> bool:
    return bool(_NO_TEST.search(output) and not _TESTED.search(re.sub(r"Ran 0 tests in .*\s+OK", "", output)))


def missing_module(output: str) -> str:
    """Name the module whose absence ended a check. It is empty if there is none, or if torch is what needs it."""
    found = _MISSING.search(output[output.rfind('File "') :])
    if found is None or found["module"] in _OF_TORCH or re.search(r"[/\\]torch[/\\]", found["file"]):
        return ""
    return found["module"]
