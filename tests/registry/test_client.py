"""Which answers of a real registry mean that something is absent, as podman reports them."""

import json

import pytest

from torchrepro.registry.client import Registry
from torchrepro.util.errors import InfraError

TAGS = ["a", "b", "c"]


def error_body(code):
    return json.dumps({"errors": [{"code": code, "message": code.lower().replace("_", " ")}]}).encode()


BODIES = {"html": b"<h1>Not Found</h1>", "empty": b"", "name": error_body("NAME_UNKNOWN")}


def losing(part, body):
    return lambda _, path: (404, body) if part in path else None


@pytest.fixture
def empty(quay, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", quay.env["CONTAINERS_REGISTRIES_CONF"])
    return Registry(quay.own, lambda: tmp_path, log_in=False)


@pytest.fixture
def registry(empty, quay, tmp_path):
    """A repository with three records, on two pages."""
    quay.page_size = 2
    for tag in TAGS:
        (tmp_path / "record").write_text(f"{quay.own}:{tag}")
        empty.push_file(tmp_path / "record", tag)
    return empty


def test_a_lost_page_of_tags_is_an_error_and_not_an_empty_list(registry, quay):
    for body in BODIES.values():
        quay.fault = losing("last=", body)
        with pytest.raises(InfraError, match="list the tags"):
            registry.list_tags()
    quay.fault = None
    assert registry.list_tags() == TAGS


def test_an_absent_repository_has_no_tags_and_no_images(empty):
    empty.ping()
    assert (empty.list_tags(), empty.pull(f"{empty.repository}:a")) == ([], False)


@pytest.mark.parametrize(
    "words",
    [
        "1 error occurred: * getting repository tags: fetching tags list: {}",
        "initializing source docker://r:a: reading manifest a in r: {}",
    ],
)
def test_podman_5_words_an_absent_repository_in_its_own_way(machine, monkeypatch, tmp_path, words):
    machine.program("podman", f"echo 'Error: {words.format('repository name not known to registry')}' >&2; exit 125")
    monkeypatch.setenv("PATH", machine.env["PATH"])
    registry = Registry("r", lambda: tmp_path, log_in=False)
    assert not (registry.list_tags() if "tags list" in words else registry.pull("r:a"))


def test_quay_s_401_for_an_absent_repository_is_explained(empty, quay):
    quay.hides_absent_repositories = True
    for action in (empty.ping, empty.list_tags, lambda: empty.pull(f"{empty.repository}:a")):
        with pytest.raises(InfraError, match="repository that does not exist: create it"):
            action()


def test_a_ping_lists_no_tags(registry, quay):
    registry.ping()
    assert quay.pages_listed == 0


def test_an_image_that_lacks_a_blob_is_an_error_and_not_absent(registry, quay):
    for body in (*BODIES.values(), error_body("BLOB_UNKNOWN")):
        quay.fault = losing("/blobs/", body)
        with pytest.raises(InfraError, match="Cannot pull"):
            registry.pull(f"{registry.repository}:a")
    assert not registry.pull(f"{registry.repository}:absent")


def test_a_server_that_is_no_registry_is_an_error_and_not_empty(registry, quay):
    quay.fault = losing("/", BODIES["html"])
    for action in (registry.ping, registry.list_tags, lambda: registry.pull(f"{registry.repository}:a")):
        with pytest.raises(InfraError):
            action()
