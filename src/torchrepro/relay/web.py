"""The relay's HTTP: its refusals, its settings, and the documents that it keeps between calls.

The relay is deployed alone and imports nothing else of torchrepro, so it uses urllib3 and not util/web.py.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Generic, TypeVar

import urllib3

T = TypeVar("T")
TIMEOUT = 4.0
# The zip and the wheel carry config/ in the package's data/; a checkout has it beside src/.
_PLACES = (Path(__file__).parents[1] / "data/config/relay.json", Path(__file__).parents[3] / "config/relay.json")
_DEFAULTS: dict[str, str] = json.loads(next(path for path in _PLACES if path.exists()).read_bytes())


class Refusal(Exception):
    """An HTTP error for the sender, who gets its status and message. Its cause goes only to the log."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def setting(name: str, default: str = "") -> str:
    """Read a setting from the Lambda's environment, or else from config/relay.json."""
    return os.environ.get(name, "").strip() or _DEFAULTS.get(name, default)


class Document(Generic[T]):
    """A cache of one remote file. `parse` raises ValueError for a bad copy, which is never kept."""

    def __init__(self, name: str, parse: Callable[[bytes], T]) -> None:
        self._name, self._parse = name, parse
        self._kept: tuple[str, float, T] | None = None  # The URL, when it was fetched, and its content.

    def get(self, url: str, max_age: float) -> T:
        """Return the parsed file, which is fetched again if the copy is older than `max_age` seconds."""
        if self._kept:
            kept_url, fetched, content = self._kept
            if kept_url == url and monotonic() - fetched < max_age:
                return content
        try:
            retries = urllib3.Retry(total=3, connect=0, read=0, other=0, respect_retry_after_header=False)
            answer = urllib3.request("GET", url, timeout=urllib3.Timeout(total=TIMEOUT), retries=retries)
            if answer.status != 200:
                raise ValueError(f"HTTP {answer.status}")
            value = self._parse(answer.data)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise Refusal(503, f"The relay cannot read {self._name}. Try again later.") from error
        self._kept = (url, monotonic(), value)
        return value
