"""Find the login for a repository: in QUAY_USERNAME and QUAY_PASSWORD, or where an engine's `login` stored it."""

import base64
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from torchrepro.engine.base import Login
from torchrepro.engine.docker_line import config_file
from torchrepro.util.cache import read_json
from torchrepro.util.process import capture

CREDENTIALS = ("QUAY_USERNAME", "QUAY_PASSWORD")
_DOCKER_HUB = "https://index.docker.io/v1/"  # Docker's name for docker.io.


class _Entry(msgspec.Struct):
    auth: str = ""


class _AuthFile(msgspec.Struct, rename="camel"):
    auths: dict[str, _Entry] = {}
    cred_helpers: dict[str, str] = {}
    creds_store: str = ""


class _HelperAnswer(msgspec.Struct, rename="pascal"):
    username: str
    secret: str


def given_login() -> Login | None:
    username, password = (os.environ.get(name, "") for name in CREDENTIALS)
    return Login(username, password, is_given=True) if username and password else None


def stored_login(repository: str) -> Login | None:
    """Return the first login that podman, Docker or Apptainer has for a repository, or for a namespace above it."""
    for stored in filter(None, (read_json(file, _AuthFile) for file in _auth_files())):
        if login := _login_in(stored, repository):
            return login
    return None


def _auth_files() -> list[Path]:
    env = os.environ
    runtime = env.get("XDG_RUNTIME_DIR")
    of_session = f"{runtime}/containers" if runtime else f"/run/containers/{getattr(os, 'getuid', int)()}"
    return [
        Path(env.get("REGISTRY_AUTH_FILE") or f"{of_session}/auth.json"),
        Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"),
        config_file(),
        Path.home() / ".apptainer/docker-config.json",
    ]


def _login_in(stored: _AuthFile, repository: str) -> Login | None:
    parts = repository.split("/")
    server = _DOCKER_HUB if parts[0] == "docker.io" else parts[0]
    namespaces = ("/".join(parts[:end]) for end in range(len(parts), 0, -1))
    for name in (*namespaces, server, f"https://{server}"):
        with suppress(KeyError, ValueError):
            return Login(*_split(stored.auths[name].auth))
    if helper := stored.cred_helpers.get(server) or stored.creds_store:
        said = capture([f"docker-credential-{helper}", "get"], stdin=server.encode(), timeout=60)
        with suppress(msgspec.DecodeError):  # It has none for this server.
            answer = msgspec.json.decode(said.stdout, type=_HelperAnswer)
            return Login(answer.username, answer.secret) if answer.secret else None
    return None


def _split(encoded: str) -> tuple[str, str]:
    username, password = base64.b64decode(encoded).decode().split(":", 1)
    return username, password
