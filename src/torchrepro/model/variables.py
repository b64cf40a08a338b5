"""The variables that a user adds to a command, each as NAME=value."""

import os
import re
import shlex
from collections.abc import Iterable

from torchrepro.util.text import without_credentials

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_WORD = r"""(?:[^\s'"\\;&|<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+"""
_LEADING = re.compile(rf"\s*(?:env\s+)?(({_NAME})={_WORD})\s+", re.DOTALL)
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWD|CREDENTIALS?|WEBHOOK)(_|$)|PASSWORD|(_|API)KEY$", re.IGNORECASE)
_RESERVED = re.compile("PATH|CONDA_PREFIX|PYTHONHOME|TORCHREPRO_.*")
_MAX_VALUE = 10_000


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET.search(name)) or without_credentials(value) != value


def parse_variable(text: str) -> str:
    """A secret's name alone takes its value from our environment, so that no command line need hold it."""
    name, equals, value = text.partition("=")
    value = value if equals else os.environ.get(name, "")
    if not (re.fullmatch(_NAME, name) and (equals or (value and is_secret(name, value)))):
        raise ValueError("expected NAME=VALUE, or the name of a secret that is set in your environment")
    if _RESERVED.fullmatch(name):
        raise ValueError(f"{name} cannot be set, since finding the image's Python or ending its processes rests on it")
    if len(text) > _MAX_VALUE or re.search("[\0\ud800-\udfff]", value):
        raise ValueError(f"expected a value in UTF-8, of at most {_MAX_VALUE:,} characters")
    return f"{name}={value}"


def split_variables(line: str) -> tuple[list[str], str]:
    """The NAME=value words that a shell line starts with, and the rest as it was written."""
    variables, rest = list[str](), line
    while leading := _LEADING.match(rest):
        if _RESERVED.fullmatch(leading[2]) and line.split()[0] == "env":  # That program can set what we cannot.
            return variables, f"env {rest[leading.start(1) :]}"
        variables.append(parse_variable(shlex.split(leading[1])[0]))
        rest = rest[leading.end() :]
    return variables, rest


def by_name(variables: Iterable[str]) -> dict[str, str]:
    """The last of each name."""
    return {variable.partition("=")[0]: variable for variable in variables}


def as_shown(variable: str) -> str:
    """For records and reports: a secret has only its name."""
    name, _, value = variable.partition("=")
    return name if is_secret(name, value) else variable


def plain_variables(variables: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (one.partition("=") for one in variables) if not is_secret(name, value)}


def secret_variables(variables: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (one.partition("=") for one in variables) if is_secret(name, value)}
