"""Checked field types, shared by config and records. `extra` tells the YAML reader how to parse and explain."""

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


def _text(pattern: str, means: str) -> Meta:
    return Meta(pattern=rf"\A(?:{pattern})\Z", extra={"means": means})


NAME_PATTERN = r"[a-z0-9][a-z0-9_.]*(?:-[a-z0-9_.]+)*"
REPOSITORY_PATTERN = r"[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?(?:/[a-z0-9][a-z0-9._-]*)+"
MAX_NAME = 40
_SEGMENTS = r"(?!.*(?:\A|/)\.\.(?:/|\Z))"

Name = Annotated[str, _text(NAME_PATTERN, "a name in lower case, such as sgpu"), Meta(max_length=MAX_NAME)]
EnvName = Annotated[str, _text(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name, such as MAX_JOBS")]
TestName = Annotated[str, _text(r"\w[\w/-]*", "a test name without test/ and .py, such as inductor/test_perf")]
RepositoryName = Annotated[str, _text(REPOSITORY_PATTERN, "a repository without a tag, such as quay.io/team/pytorch")]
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
