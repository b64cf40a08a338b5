"""Tell a failed subtest's parameters from its error.

docker/scripts/torchrepro_progress.py puts them at the start of the message, so whatever shows a failure shows them.
They are no part of the error: which subtest fails first can change while the fault stays the same.
"""

import re

_SUBTEST = re.compile(r"Subtest .{1,110}? failed: ")


def split_subtest(message: str) -> tuple[str, str]:
    """Split a message into the words that name its subtest, if it has any, and its error."""
    found = _SUBTEST.match(message)
    return (found[0], message[found.end() :]) if found else ("", message)
