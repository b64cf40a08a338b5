"""A toolchain that is less than its recipe asks for never takes the recipe's name."""

import os

import pytest

from lab import ROOT, outcomes, serve_folder

FALLS_BACK = """
ARG PORT
ARG TORCHREPRO_ATTEMPT
RUN mkdir /etc/torchrepro && python -c "import http.client, sys; \\
        index = http.client.HTTPConnection('127.0.0.1', $PORT); index.request('GET', '/pinned.whl'); \\
        sys.exit(index.getresponse().status != 200)" \\
    || echo "fallback.triton=Triton is the release, not the pin." >/etc/torchrepro/resolved.txt
"""
SUBSCRIBES = """
ARG TORCHREPRO_SECRETS
RUN --mount=type=secret,id=key test ! -s /run/secrets/key || touch /subscribed
"""


@pytest.fixture
def machine(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    yield machine
    if made := {record["image"]["toolchain"] for record in machine.records()} - {None}:
        machine.clean_up()
        machine.podman("rmi", "--force", "--no-prune", *made)


def extend_recipe(machine, lines, **settings):
    (machine.config / "docker").mkdir()
    recipe = (ROOT / "docker/Dockerfile.sample").read_text() + f"LABEL own={os.urandom(8).hex()}\n{lines}"
    (machine.config / "docker/Dockerfile.own").write_text(recipe)
    machine.configure(toolchain={"dockerfile": "Dockerfile.own", **settings})


def name_of_toolchain(machine, record):
    return machine.podman("image", "inspect", "--format={{.RepoTags}}", record["image"]["toolchain"]).strip("[]")


def test_a_fallback_shows_on_each_run_and_is_tried_again(machine, upstream, tmp_path):
    sha = upstream.commit()
    with serve_folder(tmp_path) as url:
        extend_recipe(machine, FALLS_BACK, args={"PORT": url.rpartition(":")[2]})
        first, again = (machine.inspect("build", "--sha", sha) for _ in range(2))
        name = name_of_toolchain(machine, first)
        assert name.endswith("-fallback")
        assert (list(outcomes(again)), again["image"]) == (["toolchain", "verify"], first["image"])  # No compile.
        for record in (first, again, machine.test(sha, "-i", "test_torch")):
            assert "Triton is the release" in str(record["notes"])
        (tmp_path / "pinned.whl").touch()
        pinned = machine.inspect("build", "--sha", sha)
    assert name_of_toolchain(machine, pinned) == name.removesuffix("-fallback")
    assert ("compile" in outcomes(pinned), "Triton" in str(pinned["notes"])) == (True, False)


def test_a_toolchain_that_was_built_with_no_key_is_not_taken_once_there_is_one(machine, upstream):
    sha = upstream.commit()
    extend_recipe(machine, SUBSCRIBES, secrets={"key": "SUBSCRIPTION_KEY"})
    assert name_of_toolchain(machine, machine.inspect("build", "--untrusted", "--sha", sha)).endswith("-anonymous")
    machine.env["SUBSCRIPTION_KEY"] = "not-a-real-key"
    toolchain = machine.inspect("build", "--sha", sha)["image"]["toolchain"]
    machine.podman("run", "--rm", toolchain, "test", "-e", "/subscribed")
    del machine.env["SUBSCRIPTION_KEY"]
    assert machine.inspect("build", "--sha", sha)["image"]["toolchain"] == toolchain
