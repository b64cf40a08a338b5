"""Read the files that ninja keeps in a build folder. ninja itself is only in the toolchain, and would rewrite its logs.

A killed build leaves a log cut off, so each is read as far as it is whole.
"""

import re
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path

_DEPS_HEADING = b"# ninjadeps\n\x04\0\0\0"
_IS_DEPS = 1 << 31
_BUILD = re.compile(r"^build (.*?): \S+(.*)", re.MULTILINE)
_WORKDIR = re.compile(r"^cmake_ninja_workdir = (.*)", re.MULTILINE)
_ESCAPE = re.compile(r"\$([$ :])")
_WORD = re.compile(r"(?:\$.|[^ $])+")


@dataclass(frozen=True)
class Job:
    """One command of the build. The inputs leave out those that only have to exist."""

    outputs: list[str]
    inputs: list[str]


def _words(text: str) -> list[str]:
    words = [_ESCAPE.sub(r"\1", word) for word in _WORD.findall(text)] if "$" in text else text.split()
    return [word for word in words if word != "|"]


def read_jobs(folder: Path) -> tuple[str, list[Job]]:
    """Read CMake's build.ninja. Returns the path that the folder had during the build, and the jobs."""
    text = (folder / "build.ninja").read_text(encoding="utf-8", errors="replace")
    workdir = _WORKDIR.search(text)
    text = text.replace("${cmake_ninja_workdir}", "")
    jobs = [Job(_words(outputs), _words(inputs.partition(" ||")[0])) for outputs, inputs in _BUILD.findall(text)]
    return "".join(_words(workdir[1])) if workdir else f"{folder.as_posix()}/", jobs


def read_deps(folder: Path) -> tuple[list[str], dict[int, "array[int]"]]:
    """Read what each object included. Returns the paths, and for the number of each object those of its files."""
    log, at = (folder / ".ninja_deps").read_bytes(), len(_DEPS_HEADING)
    paths: list[str] = []
    deps = {}
    while log.startswith(_DEPS_HEADING) and at + 4 <= len(log):
        (word,) = struct.unpack_from("=I", log, at)
        start, at = at + 4, at + 4 + (word & ~_IS_DEPS)
        if at > len(log) or at % 4 or at - start < 4:
            break
        numbers = array("i", log[start:at])
        if word & _IS_DEPS:  # The object, two words of its time, and its files. A later entry replaces this one.
            deps[numbers[0]] = numbers[3:]
        elif ~numbers[-1] == len(paths):
            paths.append(log[start : at - 4].rstrip(b"\0").decode(errors="replace"))
        else:
            break
    return paths, deps


def read_seconds(folder: Path) -> dict[str, float]:
    """Read the longest time that each output has taken. The latest may be that of a hit in the compiler cache."""
    seconds: dict[str, float] = {}
    for line in (folder / ".ninja_log").read_text(encoding="utf-8", errors="replace").splitlines():
        match line.split("\t"):
            case [start, end, _, output, _] if start.isdecimal() and end.isdecimal():
                seconds[output] = max((int(end) - int(start)) / 1000, seconds.get(output, 0.0))
    return seconds
