"""The cached clone of the upstream."""

import os
import subprocess

import pytest

from torchrepro.model.progress import Progress
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import Home


@pytest.fixture
def mirror(upstream, tmp_path):
    return Mirror(f"file://{upstream.path}", Home(tmp_path / "home", tmp_path / "cache"), Progress())


def test_prefixes_tags_branches_and_nightly_commits(mirror, upstream, sample):
    upstream.git("tag", "-a", "-m", "Release", "v1.0", sample.nights[0])
    upstream.git("checkout", "--quiet", "-b", "topic/x")
    topic = upstream.commit()
    assert mirror.resolve(sample.nights[1][:6].upper()) == sample.nights[1]
    assert mirror.resolve("v1.0") == sample.nights[0]
    assert mirror.resolve(upstream.git("rev-parse", "nightly~1")) == sample.nights[-2]
    assert mirror.resolve("nightly") == mirror.latest_source() == sample.nights[-1]
    assert mirror.resolve(topic) == mirror.resolve("topic/x") == topic


def test_the_clone_is_partial_and_holds_main_and_nightly_only(mirror, upstream, sample):
    upstream.git("branch", "topic")
    mirror.update()
    assert mirror.git("for-each-ref", "--format=%(refname:short)").split() == ["main", "nightly"]
    assert "blob" not in mirror.git("cat-file", "--batch-all-objects", "--batch-check")
    assert list(mirror.files(sample.nights[0], ("version.txt", "missing"))) == ["version.txt"]


def test_the_previous_source_skips_a_night_that_shares_its_commit(mirror, upstream, sample):
    upstream.git("checkout", "--quiet", "nightly")
    upstream.commit(message=f"2026-08-22 nightly release ({sample.nights[-1]})")
    assert mirror.previous_source(mirror.latest_source()) == sample.nights[-2]
    assert mirror.previous_source(mirror.resolve(next(iter(sample.culprits.values())))) == sample.nights[-2]
    assert mirror.previous_source(sample.nights[0]) is None


@pytest.mark.parametrize("name", ["0000000", "f" * 40, "no-such-branch", "abc"])
def test_an_unknown_commit_is_the_users_error(mirror, name):
    with pytest.raises(UsageError, match="is not a commit, tag or branch"):
        mirror.resolve(name)


def test_an_ambiguous_prefix_lists_the_candidates(mirror, upstream):
    commit = "commit refs/heads/main\ncommitter T <t@example.invalid> {} +0000\ndata 1\nx\n"
    script = commit.format(0) + "from refs/heads/main^0\n" + "".join(commit.format(n) for n in range(1, 1500))
    subprocess.run(["git", "fast-import", "--quiet"], input=script.encode(), cwd=upstream.path, check=True)
    prefixes = [commit[:4] for commit in upstream.git("rev-list", "main").split()]
    with pytest.raises(UsageError, match="matches several commits"):
        mirror.resolve(next(prefix for prefix in prefixes if prefixes.count(prefix) > 1))


def test_an_unreachable_upstream_is_an_infrastructure_error_without_its_password(tmp_path):
    mirror = Mirror("http://user:hunter2@127.0.0.1:1/x.git", Home(tmp_path, tmp_path), Progress())
    with pytest.raises(InfraError, match="Cannot fetch") as raised:
        mirror.resolve("main")
    assert "hunter2" not in str(raised.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_users_checkout_is_left_as_it_was(podman, new_machine, upstream):
    sha = upstream.commit()
    (upstream.path / "version.txt").write_text("edited")

    def files():
        return {path: os.lstat(path).st_mtime_ns for path in upstream.path.rglob("*")}

    before = files()
    assert new_machine(upstream.path).run("build", "--sha", "HEAD", "--json").json["sha"] == sha
    assert files() == before


def test_a_shallow_checkout_is_an_upstream_too(upstream, sample, tmp_path):
    upstream.git("clone", "--quiet", "--depth=3", f"file://{upstream.path}", tmp_path / "shallow")
    mirror = Mirror(str(tmp_path / "shallow"), Home(tmp_path / "home", tmp_path / "cache"), Progress())
    assert mirror.diff(mirror.resolve("HEAD~2"), mirror.resolve("HEAD"))
    assert mirror.files(sample.nights[-2], ("version.txt",))
