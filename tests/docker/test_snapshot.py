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
