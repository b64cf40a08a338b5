"""Checked field types, shared by config and records. `extra` tells the YAML reader how to parse each."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from torchrepro.util.units import parse_duration, parse_size


def _gpu_limit(text: str) -> int | str:
    if not text.isdigit() and text.lower() != "all":
        raise ValueError
    return int(text) if text.isdigit() else "all"


def _shared_memory(text: str) -> int | str:
    return "host" if text.lower() == "host" else parse_size(text)


def _locked_memory(text: str) -> int:
    return -1 if text.lower() in ("unlimited", "-1") else parse_size(text)


def _registry(text: str) -> str | None:
    if not re.fullmatch(f"none|{REPOSITORY_PATTERN}", text):
        raise ValueError("expected a repository without a tag, such as quay.io/team/pytorch, or none")
    return None if text == "none" else text


def _category(text: str) -> str:
    if text in _RESERVED_CATEGORIES:
        raise ValueError(f"rename the category: {', '.join(_RESERVED_CATEGORIES)} each mean something else already")
    if not re.fullmatch(NAME_PATTERN, text):
        raise ValueError("expected a name in lower case, such as sgpu")
    return text


def _text(pattern: str, means: str) -> Meta:
    return Meta(pattern=rf"\A(?:{pattern})\Z", extra={"means": means})


NAME_PATTERN = r"[a-z0-9][a-z0-9_.]*(?:-[a-z0-9_.]+)*"
REPOSITORY_PATTERN = r"[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?(?:/[a-z0-9][a-z0-9._-]*)+"
MAX_NAME = 40
PROJECT_SUITE = "project."  # With its name after it, the suite of a --project. It has no file.
# The records of `build` and `sanity` have the first two as their category, and --categories takes the others.
_RESERVED_CATEGORIES = ("build", "sanity", "all", "build-only")
_SEGMENTS = r"(?!.*(?:\A|/)\.\.(?:/|\Z))"

Name = Annotated[str, _text(NAME_PATTERN, "a name in lower case, such as sgpu"), Meta(max_length=MAX_NAME)]
CategoryName = Annotated[str, Meta(max_length=MAX_NAME, extra={"parse": _category})]
Names = Annotated[tuple[Name, ...], Meta(extra={"separator": ","})]
EnvName = Annotated[str, _text(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name, such as MAX_JOBS")]
TestName = Annotated[str, _text(r"\w[\w/-]*", "a test name without test/ and .py, such as inductor/test_perf")]
RegistryOrNone = Annotated[str, Meta(extra={"parse": _registry})] | None
RelativePath = Annotated[str, _text(_SEGMENTS + r"[\w.*][\w./*+-]*", "a relative path without '..'")]
ContainerPath = Annotated[str, _text(_SEGMENTS + r"/[\w./+-]*", "an absolute path without '..'")]
IndexAddress = Annotated[
    str,
    _text(
        r"https?://(?:[^/@?#\s]+@)?(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]+)?(?:/[^@\s]*)?",
        "an http(s) address, in whose login any of / @ ? # is percent-encoded",
    ),
]
Reason = Annotated[str, Meta(pattern=r"\S", extra={"means": "a reason"})]
Argument = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z", max_length=100_000)]
Seconds = Annotated[int, Meta(gt=0, extra={"parse": parse_duration})]
Bytes = Annotated[int, Meta(gt=0, extra={"parse": parse_size})]
GpuLimit = Annotated[int | Literal["all"], Meta(extra={"parse": _gpu_limit, "means": "a number, or all"})]
LockedMemory = Annotated[int, Meta(ge=-1, extra={"parse": _locked_memory, "means": "a size such as 64m, or unlimited"})]
FullCommit = Annotated[str, _text("[0-9a-f]{40}", "a commit id of 40 digits")]
FileName = Annotated[str, _text(r"\w[\w.+-]{0,99}", "a file's name, without a folder")]
SharedMemory = Annotated[
    int | Literal["host"], Meta(extra={"parse": _shared_memory, "means": "a size such as 16g, or host"})
]
