"""The user's files, packed and then unpacked by the script that runs in the image."""

import os
import subprocess
import sys

import pytest

from lab import ROOT
from torchrepro.probe.user_files import MAX_BYTES, UserFiles
from torchrepro.util.errors import UsageError


@pytest.fixture
def bug(tmp_path):
    files = {
        "bug/run it.sh": '#!/bin/sh\neval "$1"',
        "bug/data/é $x.txt": "deep",
        "far/pkg/tool": "echo tool",
        "blob": "b",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "far/pkg/tool").chmod(0o755)
    (tmp_path / "far/pkg/again").symlink_to(tmp_path / "far/pkg")
    (tmp_path / "weights").symlink_to("blob")
    return tmp_path


def test_files_keep_their_places_and_can_be_reached_by_name(bug):
    files = UserFiles.read(bug, "bug/run it.sh", ["bug/data/é $x.txt", "far/pkg/", "weights"])
    (bug / "files.tar").write_bytes(files.archive)
    (bug / "tmp").mkdir()
    line = "cat data/é*.txt é*.txt weights; pkg/again/tool"
    launch = [
        sys.executable,
        ROOT / "docker/scripts/with_files.py",
        bug / "files.tar",
        "files",
        f"./{files.script}",
        line,
    ]
    assert subprocess.check_output(launch, env=os.environ | {"TMPDIR": str(bug / "tmp")}) == b"deepdeepbtool\n"


def test_only_names_contents_and_modes_decide_the_name(bug):
    def name():
        return set(UserFiles.read(bug / "bug", "run it.sh", ["."]).inputs)

    before = name()
    os.utime(bug / "bug/run it.sh", (1, 1))
    (bug / "bug/__pycache__").mkdir()
    assert name() == before
    (bug / "bug/data/é $x.txt").write_text("Deep")
    assert name() != before


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "neither a file nor a folder"),
        (lambda path: (path.touch(), os.truncate(path, MAX_BYTES + 1)), "limit of 10,000 files"),
        (lambda path: (path.mkdir(), (path / "out").symlink_to("../../blob")), "leads out of"),
        (lambda path: (path.mkdir(), (path / "loop").symlink_to("loop")), "or nowhere"),
        (lambda path: path.touch(), "would both be weights"),
    ],
)
def test_what_cannot_be_copied_is_refused(bug, make, complaint):
    make(bug / "far/weights")
    with pytest.raises(UsageError, match=complaint):
        UserFiles.read(bug, "bug/run it.sh", ["far/weights", "weights"])


def test_nothing_may_hide_the_installed_torch(bug):
    (bug / "torch.py").touch()
    with pytest.raises(UsageError, match="in place of the image's torch"):
        UserFiles.read(bug, "torch.py", [])
