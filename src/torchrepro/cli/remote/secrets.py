"""Decide which secrets go to the other host: those that --send-secret names, and no others."""

import os
from collections.abc import Iterator
from pathlib import Path

from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.config_files import texts_in, yaml_files
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.model.variables import is_declared_secret, is_secret, secrets_in
from torchrepro.util.errors import UsageError
from torchrepro.util.masking import without_tokens
from torchrepro.util.text import without_credentials, without_logins

_NAMED_BY_THEMSELVES = ("env", "command", "test")


def secrets_to_send(command: str, arguments: Arguments) -> dict[str, str]:
    """Return the variables to send. A login in an option or a config file cannot be left out, so it must be named."""
    asked = arguments.get("send_secret", ())
    held = {
        name.replace("_", "-"): f"The option {name.replace('_', '-')}"
        for name, value in arguments.items()
        if isinstance(value, str) and name not in _NAMED_BY_THEMSELVES and without_credentials(value) != value
    }
    held |= dict(secret for path in yaml_files(arguments.get("config_dir")) for secret in _secrets_in(path))
    for name, place in held.items():
        if name not in asked:
            otherwise = f"allow it with --send-secret {name}"
            if "send_secret" not in COMMANDS[command].options:
                otherwise = f"move it to a --config-dir, which {command} does not send"
            raise UsageError(
                f"{place} holds a secret, which would be sent to {arguments['on']}.",
                f"Take the secret out, or {otherwise}.",
            )
    for name in asked:
        # An advised command still names the option, and has lost its login.
        if name not in held and name.replace("-", "_") not in OPTIONS and not os.environ.get(name):
            raise UsageError(
                f"--send-secret {without_tokens(name)} names no variable that is set.", "Set it, or leave it out."
            )
    return {name: os.environ[name] for name in asked if os.environ.get(name)}


def _secrets_in(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each secret of a config file, as its name for --send-secret and a description of its place."""
    text = path.read_text(errors="replace")
    previous = ""
    for parent, key, value in texts_in(path):
        if parent == "env":
            holds_secret = is_secret(key, value)
        else:
            holds_secret = is_declared_secret(key if parent == "args" else "", value)
            if previous.startswith("--") and not secrets_in(previous):  # A command may have it after a flag.
                holds_secret = holds_secret or bool(secrets_in(f"{previous} {value}"))
        previous = value
        if holds_secret:
            text = text.replace(value, "")
            yield key, f"In {path}, the key {key}"
    if without_logins(text) != text:  # In a comment, or in a file that does not parse.
        yield path.name, str(path)
