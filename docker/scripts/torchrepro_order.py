"""A pytest plugin that collects a whole file, and runs only the tests that a list names, in that list's order.

The list is a file, because thousands of names fit on no command line, and `-k` would match parts of names.
"""

import json
import os
from pathlib import Path
from typing import Any

# Taken, so that a pytest which a test starts is left alone.
_order = os.environ.pop("TORCHREPRO_ORDER", None)
_listing = os.environ.pop("TORCHREPRO_COLLECTED", None)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    global _order
    if not _order:
        return
    by_name = {item.nodeid.partition("::")[2]: item for item in items}
    if _listing:
        Path(_listing).write_text(json.dumps(list(by_name)))
    items[:] = [by_name[name] for name in json.loads(Path(_order).read_bytes()) if name in by_name]
    _order = None


def pytest_collection_finish(session: Any) -> None:
    """The sample's runner has only this hook."""
    pytest_collection_modifyitems(session.items)
