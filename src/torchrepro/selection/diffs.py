"""What changed between two commits, down to the lines."""

import os
import re

from torchrepro.selection.likelihood import Change
from torchrepro.selection.trees import is_indexed
from torchrepro.upstream.mirror import Mirror

_HUNK = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_MAX_DETAILED = 1500
_MAX_TEXT = 2**16


def changes_between(mirror: Mirror, old: str, new: str) -> list[Change]:
    """A renamed file counts under both names, a deleted one under its old name, and a submodule as its path."""
    listed = mirror.diff(old, new)
    edited = [
        path for path, change in listed.items() if change.is_edit and is_indexed(path) and not path.startswith("test/")
    ]
    edited = [path for path in edited if re.fullmatch(r"[\w./+-]+", path, re.ASCII)][:_MAX_DETAILED]
    detailed = {}
    if edited:
        sides = (blob for path in edited for blob in (listed[path].before, listed[path].after))
        mirror.blobs([blob for blob in sides if blob])  # In one request.
        patch = os.fsdecode(
            mirror.git.raw("diff-tree", "-r", "-p", "--unified=0", "--no-renames", old, new, "--", *edited)
        )
        for section in f"\n{patch}".split("\ndiff --git a/")[1:]:
            path = section.partition(" ")[0]
            hunks = [
                (int(start), int(start) + max(int(length or 1) - 1, 0)) for start, length in _HUNK.findall(section)
            ]
            detailed[path] = Change(path, tuple(hunks), section.partition("\n@@")[2][:_MAX_TEXT])
    return [detailed.get(path) or Change(path) for path in listed]
