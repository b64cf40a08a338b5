"""Say where a build failed, which files its error names, and whether another build has the same error.

Two errors are the same if they have the same words, in a file of the same name and at the same line of code. Line
numbers, folders, addresses and the compiler's guesses at what was meant are ignored.
"""

import re
from collections.abc import Collection
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from torchrepro.results.build_errors import DIAGNOSTIC
from torchrepro.results.logscan import Log

# The parts of a build that can be run alone, the least first. docker/scripts/target.py says what each does.
Stage = Literal["configure", "target", "build", "wheel", "import"]

_CMAKE = "CMake Error"
_NINJA = b"\nFAILED: "
_TARGET = re.compile(r"(?:\[code=-?\d+\] )?([\w/][\w./+@-]{0,500})(?: |$)")
_OBJECTS = (".o", ".obj", ".gch", ".pch")
_SEARCHED = 2**22  # Bytes at the end of a log. A build stops soon after its first error.
_MAX_WIDTH = 300  # A message's lines are cut there.
_SOURCE_LINE = re.compile(r" *\d+ \| +(\S.*)")
_FOLDERS = re.compile(r"[^\s:'\"`(<]*[/\\]")
_MOVES = re.compile(r"(:\d+)+(?=[: ),]|$)|\(\d+(,\d+)?\)(?=:)|\+?0x[0-9a-f]+|; did you mean .*|^ *\d+ \|")
_TEMPORARY = re.compile(r"\b(cc\w{6}(?=\.)|tmp\w{6,})")
_QUOTES = str.maketrans(dict.fromkeys("\u2018\u2019`", "'"))
_EXTENSIONS = "cpp|cc|cuh|cu|c|hpp|hip|h|inl|in|S|mm|py|cmake|txt|yaml|toml|sh|bzl"
_FILE = re.compile(rf"(?<![\w./+-])[\w./+-]+?\.(?:{_EXTENSIONS})(?:\.in)?\b")
_QUOTED = re.compile(r"['\"]([^'\"]+)['\"]|undefined symbol: (.*)|\[-W(?:error[=,])?(?:-W)?([\w-]+)")


class Part(Struct, frozen=True):
    """A part of a build that can be run alone."""

    stage: Stage
    target: str = ""  # As ninja names it.

    @property
    def is_object(self) -> bool:
        return self.target.endswith(_OBJECTS)


class BuildFailure(Struct, frozen=True):
    """A build's first error, and the least part of the build that should show it."""

    part: Part
    error: str

    @classmethod
    def read(cls, error: str, log: Log | None, ran: Stage = "build") -> "BuildFailure":
        """Place the error of a step that ran this stage. A run from elsewhere may have lost its log."""
        hits = log.find_all([_NINJA])[_NINJA] if log else []
        target = _TARGET.match(log.rest_of_line(hits[0])) if log and hits else None
        if target and target[1] != "build.ninja":
            return cls(Part("target", target[1]), error)
        return cls(Part("configure" if error.startswith(_CMAKE) else "build" if ran == "target" else ran), error)

    @property
    def files(self) -> list[str]:
        """The paths that the error and its target name, as they are written there."""
        return list(dict.fromkeys(_FILE.findall(f"{self.error}\n{self.part.target}".replace("\\", "/"))))

    def named_among(self, paths: Collection[str]) -> set[str]:
        """Pick the paths of the repository that the error names. It may give more of a path, or less."""
        named = [f"/{name}" for name in self.files]
        return {path for path in paths for name in named if name.endswith(f"/{path}") or f"/{path}".endswith(name)}

    @property
    def words(self) -> list[str]:
        """The line of code and the names that the error quotes, to look for in what a commit changed."""
        first, *rest = _telling_lines(self.error) or [""]
        quoted = (text for groups in _QUOTED.findall(first.translate(_QUOTES)) for text in groups)
        names = [name for text in quoted for name in re.findall(r"[\w.-]+", re.split("[(<]", text)[0])[-1:]]
        code = [found[1].strip() for found in map(_SOURCE_LINE.match, rest) if found]
        return [word for word in dict.fromkeys((*code, *names)) if len(word) > 3]


def _telling_lines(error: str) -> list[str]:
    """Pick the lines that tell one error from another, and leave out how the build came to it."""
    lines = error.splitlines()
    for at, line in enumerate(lines):
        if DIAGNOSTIC.match(line):
            return [line, *filter(_SOURCE_LINE.match, lines[at + 1 : at + 2])]
    if error.startswith(_CMAKE):
        return list(takewhile(lambda line: not line.startswith("Call Stack"), lines))
    return [line for line in lines if line[:1].strip()][:1] or lines[:1]


def _steady(line: str) -> str:
    line = _FOLDERS.sub("", line[:_MAX_WIDTH].translate(_QUOTES))
    return " ".join(_TEMPORARY.sub("", _MOVES.sub("", line)).split())[:160]


def error_line(error: str) -> str:
    """Return what an error says in one line, without the includes or the frames that lead to it."""
    lines = _telling_lines(error)
    return " ".join(line.strip() for line in lines[: 2 if error.startswith(_CMAKE) else 1])


def gist(error: str) -> list[str]:
    """Reduce an error to what stays the same from commit to commit."""
    return [_steady(line) for line in _telling_lines(error)]


def has_error(error: str, first: str, log: Log) -> bool:
    """Tell whether a failed build has this error, as its `first` one or after others."""
    wanted = gist(error)
    if wanted == gist(first):
        return True
    if not (wanted and DIAGNOSTIC.match(error_line(error))):  # Only a compiler goes on after an error.
        return False
    lines = log.tail(_SEARCHED).splitlines()
    found = (at for at, line in enumerate(lines) if DIAGNOSTIC.match(line[:_MAX_WIDTH]))
    return any(gist("\n".join(lines[at : at + 2])) == wanted for at in found)
