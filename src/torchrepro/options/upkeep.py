"""Declare the options of the commands that look after a host."""

from pathlib import Path

from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare
from torchrepro.util.units import exact_size


class UpkeepOptions(Group):
    """Upkeep, and the sample."""

    limit: int | None = declare(
        None,
        Option("the most runs or tests to show in each list (default: 20, or 500 tests in JSON)", "N", values.count),
    )
    older_than: int | None = declare(
        None,
        Option(
            "remove what went unused for this long, such as 14d (default: 30d, unless --max-size is given)",
            "AGE",
            values.age,
            show="{}s".format,
        ),
    )
    max_size: int | None = declare(
        None,
        Option(
            "remove the oldest until the rest fits in this, such as 200g", "SIZE", values.disk_size, show=exact_size
        ),
    )
    results: bool = declare(
        False, Option("also remove old test results and bisect answers, which may have no other copy")
    )
    directory: Path | None = declare(None, Option("a new or empty folder", "DIR", Path, positional=True))
