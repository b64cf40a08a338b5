"""A pull request's build starts from a copy of the nightly's caches, and leaves nothing for the next one."""

import pytest

from torchrepro.util.state import locked

BUILD, START = ".ci/pytorch/build.sh", "set -euo pipefail"
# It says what it finds in the build tree and the compiler cache, and leaves its own name in both.
MARKING = """
mkdir -p build
echo "found: $(cat build/marks 2>/dev/null | xargs) / $(cat "$CCACHE_DIR/marks" 2>/dev/null | xargs)."
cat aten/who | tee -a build/marks >>"$CCACHE_DIR/marks"
"""


@pytest.fixture
def found_by(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    upstream.commit({BUILD: (START, START + MARKING)})

    def build(who, *options):
        said = machine.run("build", "--sha", upstream.commit({"aten/who": f"{who}\n"}), *options).output
        return said.partition("found: ")[2].partition(".")[0]

    build.machine = machine
    assert build("night") == " / "
    return build


def test_each_starts_from_the_nightlys_caches_and_writes_nothing_back(found_by):
    assert [found_by(who, "--untrusted") for who in ("one", "two")] == ["night / night"] * 2
    assert found_by("next") == "night / night"
    assert not list(found_by.machine.home.glob("live/*/"))


def test_a_tree_that_is_in_use_or_has_seen_secrets_is_not_copied(found_by):
    machine = found_by.machine
    with locked(machine.home / "cache/builds/sample-podman", print):
        assert found_by("one", "--untrusted") == " / night"
    machine.configure(secrets={"build": ["BUCKET_KEY"]})
    assert found_by("two", "--untrusted") == " / night"
