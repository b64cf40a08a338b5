"""Whose login reaches a registry, and how."""

import base64
import json

import pytest

from lab import Machine
from torchrepro.registry.client import Registry
from torchrepro.registry.logins import stored_login
from torchrepro.registry.routes import Route, routes
from torchrepro.util.errors import InfraError, UsageError


def entry(login):
    return {"auth": base64.b64encode(login.encode()).decode()}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Write a login file under a home folder that has nothing else."""
    for name in ("HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "DOCKER_CONFIG", "QUAY_USERNAME", "QUAY_PASSWORD"):
        monkeypatch.delenv(name, raising=False)

    def write(name, **content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    return write


@pytest.mark.parametrize("file", ["containers/auth.json", ".config/containers/auth.json", ".docker/config.json"])
def test_a_stored_login_gets_a_token_for_each_scope_and_a_new_one_when_that_expires(quay, store, tmp_path, file):
    quay.login = "robot:pass:word"
    (tmp_path / "record").write_text("content")
    with pytest.raises(InfraError, match="docker login"):
        Registry(quay.own, lambda: tmp_path).ping()
    store(file, auths={quay.address: entry(quay.login)})
    registry = Registry(quay.own, lambda: tmp_path)
    assert not registry.pull_file("a", tmp_path / "pulled", 1000)
    registry.push_file(tmp_path / "record", "a")
    quay.tokens.clear()
    assert registry.pull_file("a", tmp_path / "pulled", 1000)
    assert registry.list_tags() == ["a"]


def test_our_variables_win_and_go_to_no_other_host(store, tmp_path, monkeypatch):
    store(".docker/config.json", auths={"a.test": entry("stored:x")})
    monkeypatch.setenv("QUAY_USERNAME", "given")
    monkeypatch.setenv("QUAY_PASSWORD", "y")
    assert Registry("a.test/team/torch", lambda: tmp_path).login().username == "given"
    assert Registry("a.test/team/torch", lambda: tmp_path).login("mirror.test/team/torch") is None
    assert Registry("a.test/team/torch", lambda: tmp_path, log_in=False).login().username == "stored"


def test_the_nearest_namespace_wins_and_a_helper_comes_last(store, tmp_path, monkeypatch):
    machine = Machine(tmp_path / "machine")
    answer = json.dumps({"Username": "helped", "Secret": "z"})
    machine.program(
        "docker-credential-ring", f"[ \"$(cat)\" = b.test ] || {{ echo not found; exit 1; }}; echo '{answer}'"
    )
    monkeypatch.setenv("PATH", machine.env["PATH"])
    auths = {"a.test": entry("host:x"), "a.test/team": entry("team:x"), "b.test": {}}
    store(".docker/config.json", auths=auths, credsStore="ring")
    found = map(stored_login, ("a.test/team/torch", "a.test/teams/torch", "b.test/torch", "c.test/torch"))
    assert [login and login.username for login in found] == ["team", "host", "helped", None]


def test_only_loopback_and_what_is_marked_so_may_go_without_tls(store, tmp_path, monkeypatch):
    settings = """
        [[registry]]
        prefix = "*.lab.test"
        insecure = true
        [[registry]]
        prefix = "a.test/team"
        location = "b.test/copy"
        [[registry]]
        location = "c.test"
        blocked = true
    """
    (tmp_path / "registries.conf").write_text(settings)
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    assert routes("gpu.lab.test/torch", True) == [Route("gpu.lab.test/torch", True)]
    assert routes("localhost:5000/torch", True) == [Route("localhost:5000/torch", True)]
    assert routes("a.test/team/torch", True) == [Route("b.test/copy/torch", False)]
    assert routes("a.test/team/torch", False) == [Route("a.test/team/torch", False)]
    assert routes("a.test/teams", True) == [Route("a.test/teams", False)]
    with pytest.raises(UsageError, match=r"blocks c\.test"):
        routes("c.test/torch", True)
