"""Read the exception behind a failure, and the frames that led to it, from the text that the record kept."""

import re
from typing import NamedTuple

from torchrepro.results.junit import MAX_DETAILS
from torchrepro.results.wrappers import points_to_a_rank

_FRAME = re.compile(r'  File "(.+)", line (\d{1,9}),? in (\S+)')
_PYTEST_FRAME = re.compile(r"^(\S+\.py):(\d{1,9}):(?: in (\S+)| ?\w*)$", re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class Raised(NamedTuple):
    """An exception with the frames that led to it."""

    frames: list[Frame]  # The innermost comes last.
    exception: str = ""  # Its class and its whole message.


def read_traceback(details: str) -> Raised:
    """Parse the traceback of the exception that caused a failure.

    Operator tests raise an exception of their own from the real one, and distributed tests quote a rank's.
    """
    text = details[-MAX_DETAILS:].rpartition("\nDuring handling of the above exception")[2]
    text = text.partition("\nThe above exception was the direct cause")[0]
    parts = map(_read_frames, reversed(text.split("Traceback (most recent call last):\n")))
    if found := [raised for raised in parts if raised.frames]:
        return next((raised for raised in found if not points_to_a_rank(raised.exception)), found[0])
    return Raised([Frame(file, int(line), function) for file, line, function in _PYTEST_FRAME.findall(text)])


def read_crash(details: str) -> Raised:
    """Parse the crashed thread's frames. faulthandler prints every thread, with the innermost frame first."""
    thread = details[:MAX_DETAILS].partition("\nCurrent thread ")[2].partition("\n\n")[0]
    return Raised(_read_frames(thread).frames[::-1])


def _read_frames(text: str) -> Raised:
    frames: list[Frame] = []
    lines = text.split("\n")
    for number, line in enumerate(lines):
        if frame := _FRAME.fullmatch(line):
            frames.append(Frame(frame[1].replace("\\", "/"), int(frame[2]), frame[3]))
        elif frames and line[:1].strip():
            return Raised(frames, "\n".join(lines[number:]))
        elif frames and not frames[-1].source:
            frames[-1] = frames[-1]._replace(source=line.strip())
    return Raised(frames)
