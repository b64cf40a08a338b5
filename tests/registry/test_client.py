"""Which answers of a real registry mean that something is absent, and how a host reaches one."""

import json
import subprocess
import tarfile

import pytest

from torchrepro.engine.container_line import Policy
from torchrepro.engine.podman import Podman
from torchrepro.registry.client import Registry
from torchrepro.util.errors import InfraError, UsageError

ENGINE = Podman(Policy())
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
    assert (empty.list_tags(), empty.pull(ENGINE, f"{empty.repository}:a")) == ([], False)


def test_quay_s_401_for_an_absent_repository_is_explained(empty, quay):
    quay.hides_absent_repositories = True
    for action in (empty.ping, empty.list_tags, lambda: empty.pull(ENGINE, f"{empty.repository}:a")):
        with pytest.raises(InfraError, match="repository that does not exist: create it"):
            action()


def test_a_ping_lists_no_tags(registry, quay):
    registry.ping()
    assert quay.pages_listed == 0


def test_an_image_that_lacks_a_blob_is_an_error_and_not_absent(registry, quay, tmp_path):
    for body in (*BODIES.values(), error_body("BLOB_UNKNOWN")):
        quay.fault = losing("/blobs/", body)
        with pytest.raises(InfraError, match="Cannot pull"):
            registry.pull(ENGINE, f"{registry.repository}:a")
        with pytest.raises(InfraError, match="Cannot pull"):
            registry.pull_file("a", tmp_path / "pulled", 1000)
    assert not registry.pull(ENGINE, f"{registry.repository}:absent")


def test_a_server_that_is_no_registry_is_an_error_and_not_empty(registry, quay):
    quay.fault = losing("/", BODIES["html"])
    for action in (registry.ping, registry.list_tags, lambda: registry.pull(ENGINE, f"{registry.repository}:a")):
        with pytest.raises(InfraError):
            action()


def podman_says(*arguments):
    return subprocess.check_output(["podman", *map(str, arguments)], text=True).strip()


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_a_record_that_podman_pushed_is_read(empty, tmp_path, compression):
    (tmp_path / "record.zip").write_text(empty.repository)
    with tarfile.open(tmp_path / "layer.tar", "w") as layer:
        layer.add(tmp_path / "record.zip", "record.zip")
    image = podman_says("import", "--quiet", "--change=LABEL torchrepro.kind=record", tmp_path / "layer.tar")
    podman_says("push", "--quiet", f"--compression-format={compression}", image, f"{empty.repository}:old")
    podman_says("rmi", image)
    assert empty.pull_file("old", tmp_path / "pulled", 100_000)
    assert (tmp_path / "pulled").read_text() == empty.repository


def test_podman_reads_a_record_that_we_pushed(registry, tmp_path):
    image = podman_says("pull", "--quiet", f"{registry.repository}:a")
    podman_says("save", "--quiet", "--format=docker-dir", f"--output={tmp_path}/saved", image)
    podman_says("rmi", image)
    (layer,) = json.loads((tmp_path / "saved/manifest.json").read_text())["layers"]
    with tarfile.open(tmp_path / "saved" / layer["digest"].removeprefix("sha256:")) as archive:
        assert archive.extractfile("record.zip").read().decode() == f"{registry.repository}:a"


def test_a_file_past_the_limit_is_refused_however_well_it_packs(empty, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(2**20))
    empty.push_file(tmp_path / "zeros", "zeros")
    with pytest.raises(UsageError, match="larger than the limit"):
        empty.pull_file("zeros", tmp_path / "pulled", 2**19)


def test_a_blob_that_was_changed_on_the_way_is_an_error(registry, quay, tmp_path):
    quay.fault = lambda _, path: (200, b"other") if "/blobs/" in path else None
    with pytest.raises(InfraError, match="not that of a registry"):
        registry.pull_file("a", tmp_path / "pulled", 1000)


def test_a_mirror_is_read_first_and_cannot_say_that_a_tag_is_absent(registry, repository, tmp_path, monkeypatch):
    (tmp_path / "record").write_text("mirrored")
    Registry(repository, lambda: tmp_path).push_file(tmp_path / "record", "a")
    settings = f'[[registry]]\nlocation = "{registry.repository}"\n[[registry.mirror]]\nlocation = "{repository}"\n'
    (tmp_path / "registries.conf").write_text(settings)
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    for tag, text in (("a", "mirrored"), ("b", f"{registry.repository}:b")):
        assert registry.pull_file(tag, tmp_path / "pulled", 1000)
        assert (tmp_path / "pulled").read_text() == text
