"""Tell when the test runner itself, run_test.py or pytest, went wrong, and neither a test nor torch.

Each function that looks for such a fault returns its message, or an empty string if the runner is not to blame.
"""

import re

from torchrepro.results.logscan import Log
from torchrepro.results.tracebacks import last_exception
from torchrepro.util.text import first_line

NO_RUNNER = "The runner did not start"  # Stored records are recognised by this text, so it must not change.
INTERNAL = "INTERNALERROR> "  # pytest puts it before each line of its own traceback.
PYTEST_CRASHED, PYTEST_REFUSED = 3, 4  # Its exit codes.

_SEARCHED = 2**18
_SHOWN_LINES = 12
IN_CONFTEST = "ImportError while loading conftest"  # Whatever the exception is.
_START = re.compile(rf"^(?:Traceback \(most recent call last\):|{IN_CONFTEST} .*)$", re.MULTILINE)
# Up to the exception's line. Python indents its frames, and pytest marks the exception with an E.
_PYTHONS = re.compile(r".*\n(?: .*\n)*.*")
_PYTESTS = re.compile(r".*\n(?:(?!E ).*\n)*(?:E .*\n?)+")
_CHAINED = re.compile(r"\s*(?:During handling of the above|The above exception was)")
_OF_RUNNER = re.compile(
    rf'File "(?:.*/)?(?:run_test\.py|_pytest/config/__init__\.py)"|^{IN_CONFTEST}|No module named .pytest.$',
    re.MULTILINE,
)
# torch/testing is the runner's own library.
_OF_TORCH = re.compile(r"(?:-packages|/pytorch)/torch/(?!testing/)\S*\.py\b")
_NAMES_TORCH = re.compile(r"'torch\b(?!\.testing)|libtorch|libc10|undefined symbol")
_REFUSAL = re.compile(r"^\S+: error: .*|^ERROR: (?!usage:|.*not found|found no collectors).*", re.MULTILINE)
_NO_SUCH_FILE = "argument -i/--include: invalid choice"  # From run_test.py.
_TOOK_A_FILE = re.compile(rb"Running \S+(?: \d+/\d+)? \.\.\.|Executing \[")


def fault_in(output: str) -> str:
    """Describe the last traceback of this output, if it is the runner's own."""
    traceback = _last_traceback(output.replace("\\", "/"))
    return _described(traceback, NO_RUNNER) if _OF_RUNNER.search(traceback) else ""


def crash_of_pytest(traceback: str) -> str:
    """Describe a crash inside pytest, unless the exception came out of torch."""
    return _described(traceback.strip(), f"{NO_RUNNER}, or crashed inside")


def internal_error(log: Log) -> str:
    """Return the last traceback that pytest printed of itself."""
    found = log.last_match(re.compile(f"({INTERNAL})Traceback".encode()), 0, log.size)
    lines = log.text(found[0], _SEARCHED).splitlines() if found else []
    return "\n".join(line.removeprefix(INTERNAL) for line in lines if line.startswith(INTERNAL))


def refusal_in(output: str) -> str:
    """Describe pytest's refusal of its arguments, as when a plugin is missing."""
    found = _REFUSAL.search(output)
    return f"{NO_RUNNER}: {first_line(found[0], 500)}" if found else ""


def is_absent_file(fault: str) -> bool:
    """Tell whether a runner's error says only that the commit has no such test file."""
    return _NO_SUCH_FILE in fault


def exit_before_any_file(log: Log, code: int) -> str:
    """Describe how run_test.py gave up with no traceback. A signal is not its fault."""
    output = log.tail(_SEARCHED)
    if not 0 < code < 128 or last_exception(output) or log.search(_TOOK_A_FILE, 0, log.size) < log.size:
        return ""
    reason = first_line(output.splitlines()[-1], 500) if output else f"it exited with code {code}."
    return f"{NO_RUNNER}: {reason}"


def end_of(log: Log) -> str:
    """Return enough of the log's end for a traceback through pluggy, with a few more after it."""
    return log.tail(_SEARCHED)


def _last_traceback(output: str) -> str:
    """Return the last traceback, with those it was raised from. The harness's own follow-ups are skipped."""
    found: list[str] = []
    end = 0
    for start in _START.finditer(output):
        pattern = _PYTESTS if start[0].startswith(IN_CONFTEST) else _PYTHONS
        if match := pattern.match(output, start.start()):
            is_chained = found and any(map(_CHAINED.match, output[end : start.start()].splitlines()[-3:]))
            found.append(f"{found.pop()}\n{match[0]}" if is_chained else match[0])
            end = match.end()
    return next((traceback for traceback in reversed(found) if last_exception(traceback)), "")


def _described(traceback: str, heading: str) -> str:
    """Write a heading and the end of a traceback, or nothing if the exception came out of torch."""
    lines = traceback.strip().splitlines() or ["pytest gave no reason."]
    error = last_exception(traceback) or lines[-1]
    if _OF_TORCH.search(traceback.replace("\\", "/")) or _NAMES_TORCH.search(error):
        return ""
    return "\n".join([f"{heading}: {first_line(error, 500)}", *(line[:300] for line in lines[-_SHOWN_LINES:])])
