"""Read how a check of the user's own ended: whether it started at all, and what its last error was."""

import re
import signal
from typing import NamedTuple

from torchrepro.results.own_check import missing_module
from torchrepro.results.ranks import first_to_raise, without_labels
from torchrepro.results.signature import steady_words
from torchrepro.results.tracebacks import last_exception
from torchrepro.results.wrappers import error_beneath, is_from_a_peer
from torchrepro.util.text import shorten

MAX_SHOWN = 2000
_SIGNALS = {128 + number: number.name for number in signal.Signals}
# A progress bar leaves its line unfinished.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):$|^E {3}", re.MULTILINE)
_IGNORED = re.compile(r"^Exception ignored .*\n(?:Traceback .*\n)?(?: .*\n)*.*", re.MULTILINE)  # As Python shuts down.
_PYTEST_ASSERT = re.compile(r"^E +assert .*", re.MULTILINE)
# The source line of a frame in the copy of the user's files.
_OWN_FRAME = re.compile(r'^ +File "[^"]*/check(?:-\w+)?/[^"]+", line .*\n {4}(.*)', re.MULTILINE)
_WARNING = re.compile(r"^\S.*:\d+: \w*Warning: .*(?:\n {2}\S.*)?|^\[?[WI]\d{3,4} .*", re.MULTILINE)
_COMPLAINT = re.compile(r"error|fail|fatal|assert|abort|mismatch|wrong|unexpected", re.IGNORECASE)
# A check's own paths and temporary names, and short commit ids and other hexadecimal.
_PLACES = re.compile(
    r"""(?<![\w.])(?:[A-Z]:\\|\.{0,2}/)[^\s'"]+|\btmp[\w.]{6,}|\b(?:git)?(?=[a-f-]*\d)[0-9a-f]{7}[0-9a-f-]*\b"""
)
_LAST_LINES = 3
_MAX_COMPARED = 1000

_SYNTAX_ERROR = re.compile(r"(?:Syntax|Indentation|Tab)Error: .*|.*: (?:line )?\d+: [Ss]yntax error.*")
_MISSING_FILE = re.compile(
    r".*python[\w.]*: (?:can't open file .*|No module named (?!torch)\S+)|\S*sh: (?:\d+: )?(?:cannot|Can't) open .*"
    r"|ERROR: file or directory not found.*"
)
_NO_PROGRAM = re.compile(r".*(?:not found|No such file or directory|Permission denied|Is a directory|format error)")
_MISSING_LATER = re.compile(
    r"^(?:E +)?(?:ModuleNotFoundError: No module named '(?!torch\b)|FileNotFoundError: )", re.MULTILINE
)


class LastError(NamedTuple):
    """The last error of a check: a signature to compare, and a line to show."""

    signature: str  # Without what differs from run to run, or from commit to commit.
    line: str


def _steady(text: str) -> str:
    return steady_words(_PLACES.sub("#", text))


def _last_exception(output: str) -> tuple[str, str]:
    """Return the text before the last exception, and the error beneath that exception's wrappers."""
    line = last_exception(output)
    if not line:
        return "", ""
    *_, place = re.finditer(rf"^(?:E +)?({re.escape(line[:300])})", output, re.MULTILINE)
    before, message = output[: place.start()], re.sub(r"(?m)^E +", "", output[place.start(1) :])
    return before, error_beneath(message, output)


def _raised(output: str, code: int) -> LastError | None:
    before, error = _last_exception(_PYTEST_ASSERT.sub("E   AssertionError", output))
    if not error:
        return None
    line = error.partition("\n")[0]
    parts = [line]
    if " " not in line:  # Only the line that raised it tells one bare `assert` from another.
        parts += [f"at {source}" for source in re.findall(r"^(?: {4}|> +)(\w.*)", before, re.MULTILINE)[-1:]]
    if line.startswith("AssertionError"):  # All of a script's calls of assert_close fail in the same words.
        frames = output[: output.rfind(line)] if line in output else before
        parts += [f"in {source}" for source in _OWN_FRAME.findall(frames.rpartition("Traceback (most")[2])]
    signature = _steady(" ".join(map(str.strip, parts)))[:_MAX_COMPARED]
    return LastError(signature if code == 1 else f"exit {code} | {signature}", line)


def _without_noise(output: str) -> str:
    return _IGNORED.sub("", _WARNING.sub("", without_labels(output)))


def _telling_lines(output: str) -> dict[str, str]:
    """Pick the last lines of a check that raised nothing, by their words. One that complains stands for them all."""
    lines: dict[str, str] = {}
    for line in reversed(output.splitlines()[-50:]):
        words = re.sub(r"\w*\d\w*", "#", _steady(line[:300])).strip()
        if re.search(r"[^\W\d]", words) and len(lines) < _LAST_LINES:
            lines.setdefault(words, line)
    return next(({words: line} for words, line in lines.items() if _COMPLAINT.search(words)), lines)


def last_error(output: str, code: int) -> LastError:
    """Find how a failed check ended: by a signal, with an exception, or else with its last lines of text."""
    if code in _SIGNALS:
        return LastError(_SIGNALS[code], f"Ended by {_SIGNALS[code]}.")
    output = _without_noise(first_to_raise(output) or output)
    if _TRACEBACK.search(output) and (raised := _raised(output, code)):
        return raised
    return LastError(" | ".join([f"exit {code}", *_telling_lines(output)]), f"Exit code {code}.")


def error_shown(message: str) -> str:
    """Find the error again in what was `shown` of a failed check's output, for its numbers."""
    output, is_wordless, _ = _without_noise(message).rpartition("\nExit code ")
    if is_wordless:
        return " ".join(reversed(_telling_lines(output).values())) or output.rpartition("\n")[2]
    return _last_exception(_without_noise(message))[1]


def did_not_start(output: str, code: int) -> bool:
    """Tell whether the shell or the interpreter gave up before the check itself ran."""
    lines = [line for line in _WARNING.sub("", output).splitlines() if line.strip()]
    if not lines or _TRACEBACK.search(output):
        return False
    if code in (126, 127):
        return bool(_NO_PROGRAM.fullmatch(lines[-1]))
    is_python_or_shell = code in (1, 2) and len(lines) <= 5
    if is_python_or_shell and any(map(_SYNTAX_ERROR.fullmatch, lines)):
        return True
    return any(map(_MISSING_FILE.fullmatch, lines if code == 4 else lines[-1:]))  # 4 is pytest's.


def shown(output: str, ending: str = "") -> str:
    """Cut output to its last whole lines, and add `ending` unless it is among the last of them already."""
    output = first_to_raise(output) or output  # What the other ranks and their launcher print would crowd it out.
    is_near_the_end = ending in output[-MAX_SHOWN // 2 :]
    text = output if is_near_the_end else f"{output}\n{shorten(ending, MAX_SHOWN // 4)}".lstrip("\n")
    if len(text) <= MAX_SHOWN:
        return text
    tail = text[4 - MAX_SHOWN :]
    return "...\n" + (tail.partition("\n")[2] or tail)


def advice_for(output: str) -> str:
    """Say what to do about a check that did not start, or lacked a file or a peer. Any other output gets no advice."""
    lines = output.splitlines()
    if any(map(_SYNTAX_ERROR.fullmatch, lines)):
        return "The image's Python or shell cannot read the check. Correct it, and give it with --script FILE."
    if "bad interpreter" in output[-300:]:
        return "The image lacks the program that the script's #! line names, or that line ends as on Windows."
    if output.endswith(("Permission denied", "format error")):
        return "The check cannot be executed. --script takes a .py file, a script with a #! line, or a program."
    if module := missing_module(output):
        return f"The check lacks {module}. If it is yours, copy it in with --file. If not, try --pip {module}."
    if _MISSING_LATER.search(output):
        return "The check lacks a module or a file. --pip installs a package, and --file PATH copies yours beside it."
    if "ProcessRaisedException" in output and is_from_a_peer(output.rpartition("ProcessRaisedException")[2]):
        return "mp.spawn shows one rank's error, and this one only lost its peer. Have each rank print its own."
    if any(_MISSING_FILE.fullmatch(line) or _NO_PROGRAM.fullmatch(line) for line in lines):
        return "The check runs in the image, which has none of your files. Bring them with --script FILE and --file."
    return ""
