"""The options of `history`."""

from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare


class HistoryOptions(Group):
    """How far back."""

    nights: int = declare(90, Option("how many of the latest nights to read (default: 90)", "N", values.count))
