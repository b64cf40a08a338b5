"""Declare the options of the commands that look after a host."""

from pathlib import Path

from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare
from torchrepro.util.units import parse_duration, parse_size


class UpkeepOptions(Group):
    """Upkeep, and the sample."""

    limit: int | None = declare(
        None,
        Option(
            "list at most this many runs, or tests of each kind (default: 20, or 500 tests in JSON)", "N", values.count
        ),
    )
    older_than: int | None = declare(None, Option("remove what is older than this, such as 14d", "AGE", parse_duration))
    max_size: int | None = declare(
        None, Option("remove the oldest until the rest fits in this, such as 200g", "SIZE", parse_size)
    )
    results: bool = declare(False, Option("also remove old runs and their culprits, which may be the only copy"))
    directory: Path | None = declare(None, Option("a new or empty folder", "DIR", Path, positional=True))
