"""Mark each image with a variable, by which a container that was started from it knows where it is.

Nothing else tells it: an image's id and labels are out of sight from inside.
"""

import os
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrepro.engine.base import PLATFORM_LABEL

STAMP = "TORCHREPRO_IMAGE"


@dataclass(frozen=True)
class Stamp:
    """The mark of the image that this process runs in."""

    text: str
    platform: str
    made: int  # No file of the image is newer.


def new_stamp(labels: Mapping[str, str]) -> str:
    return f"{labels.get(PLATFORM_LABEL, '')}/{int(time.time()) + 1}/{secrets.token_hex(8)}"


def own_stamp() -> Stamp | None:
    """Read the stamp. A login by ssh or sudo lacks the image's variables, but the first process has them."""
    text = os.environ.get(STAMP, "")
    with suppress(OSError):
        found = re.search(rf"(?:^|\0){STAMP}=([^\0]*)", os.fsdecode(Path("/proc/1/environ").read_bytes()))
        text = text or (found[1] if found else "")
    parts = re.fullmatch(r"(.*)/(\d+)/[0-9a-f]{16}", text)
    return Stamp(text, parts[1], int(parts[2])) if parts else None
