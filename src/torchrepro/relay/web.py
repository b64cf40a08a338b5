"""The relay's HTTP: its refusals, its settings, and the documents that it keeps between calls."""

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
    """The sender gets the status and the message. The cause goes only to the log."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def setting(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or _DEFAULTS.get(name, default)


class Document(Generic[T]):
    """The last good copy of a remote file. `parse` raises ValueError for a bad one, which is never kept."""

    def __init__(self, name: str, parse: Callable[[bytes], T]) -> None:
        self._name, self._parse = name, parse
        self._kept: tuple[str, float, T] | None = None

    def get(self, url: str, max_age: float) -> T:
        if self._kept and self._kept[0] == url and monotonic() - self._kept[1] < max_age:
            return self._kept[2]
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
