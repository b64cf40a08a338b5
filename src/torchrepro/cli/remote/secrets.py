"""Decide which secrets go to the other host: those that --send-secret names, and no others."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from torchrepro.cli.parser import Arguments
from torchrepro.model.variables import is_secret
from torchrepro.util.errors import UsageError
from torchrepro.util.text import without_credentials

_NAMED_BY_THEMSELVES = ("env", "command", "test")


def secrets_to_send(arguments: Arguments, config_files: Sequence[Path]) -> dict[str, str]:
    """The variables. A login that an option or a config file holds cannot be left out, so it is refused."""
    asked = arguments.get("send_secret", ())
    held = {
        name.replace("_", "-"): "The option"
        for name, value in arguments.items()
        if isinstance(value, str) and name not in _NAMED_BY_THEMSELVES and without_credentials(value) != value
    }
    held |= {key: f"In {path}, the key" for path in config_files for key in _secret_keys(_read(path))}
    for name, place in held.items():
        if name not in asked:
            raise UsageError(
                f"{place} {name} holds a secret, which would be sent to {arguments['on']}.",
                f"Take the secret out, or allow it with --send-secret {name}.",
            )
    for name in asked:
        if name not in held and not os.environ.get(name):
            raise UsageError(f"--send-secret {name} names no variable that is set.", "Set it, or leave it out.")
    return {name: os.environ[name] for name in asked if os.environ.get(name)}


def _read(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError):
        return {path.name: path.read_text(errors="replace")}  # The command that reads it says what is wrong.


def _secret_keys(document: Any) -> Iterator[str]:
    pending, seen = [("", "", document)], set()
    while pending:
        parent, key, value = pending.pop()
        if isinstance(value, dict | list) and id(value) not in seen:  # An alias can lead in a circle.
            seen.add(id(value))
            if isinstance(value, dict):
                pending += [(key, str(name), inner) for name, inner in value.items()]
            else:
                pending += [(parent, key, inner) for inner in value]
        elif isinstance(value, str) and is_secret(key if parent in ("env", "args") and value else "", value):
            yield key
