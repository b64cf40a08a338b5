"""Putting a step's files back must never reach past its own folders."""

import os
import runpy
import shutil
import sys

import pytest

from lab import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tries are forked on Linux only")


def link_in_place_of(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


def hard_link_in_place_of(path, target):
    path.unlink()
    os.link(target, path)


@pytest.mark.parametrize(
    ("change", "is_undone"),
    [
        (lambda own, other: (own / "new").symlink_to(other), True),
        (lambda own, other: shutil.copytree(own / "folder", own / "new/folder", symlinks=True), True),
        (lambda own, other: shutil.rmtree(own / "folder"), False),  # Its link is not made again.
        (link_in_place_of, False),
        (lambda own, other: link_in_place_of(own / "folder", other), False),
        (lambda own, other: link_in_place_of(own / "folder/file", other / "file"), False),
        (lambda own, other: hard_link_in_place_of(own / "folder/file", other / "file"), False),
    ],
)
def test_nothing_is_changed_through_a_link(tmp_path, change, is_undone):
    own, other = tmp_path / "own", tmp_path / "other"
    for folder, text in ((own / "folder", "ours"), (other, "another's")):
        folder.mkdir(parents=True)
        (folder / "file").write_text(text)
    (own / "folder/link").symlink_to(other)
    snapshot = runpy.run_path(ROOT / "docker/scripts/torchrepro_snapshot.py")["Snapshot"]([own], 0)
    change(own, other)
    assert (snapshot.restore() == "") == is_undone
    assert not (own / "new").exists()
    assert {file.name: file.read_text() for file in other.iterdir()} == {"file": "another's"}


def contents(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda deep: (deep / "file").write_text("another"),
        lambda deep: (deep / "new/folder").mkdir(parents=True),
        lambda deep: shutil.rmtree(deep.parent),
        lambda deep: deep.parent.rename(deep.parent.with_name("moved")),
    ],
)
def test_a_change_deep_down_is_undone_each_time(tmp_path, change, is_watched):
    deep = tmp_path / "a/b/c"
    deep.mkdir(parents=True)
    (deep / "file").write_text("ours")
    before = contents(tmp_path)
    snapshot = runpy.run_path(ROOT / "docker/scripts/torchrepro_snapshot.py")["Snapshot"]([tmp_path], 0)
    if not is_watched:
        snapshot.leave()
    for _ in range(2):
        change(deep)
        assert (snapshot.restore(), contents(tmp_path)) == ("", before)


def test_bytecode_that_python_renewed_does_not_end_the_tries(tmp_path):
    stale = tmp_path / "__pycache__/module.cpython-312.pyc"
    stale.parent.mkdir()
    stale.write_text("stale")
    os.utime(stale, (1, 1))
    snapshot = runpy.run_path(ROOT / "docker/scripts/torchrepro_snapshot.py")["Snapshot"]([tmp_path], 2)
    stale.write_text("renewed")
    assert (snapshot.restore(), stale.exists()) == ("", False)
