"""HTTP with retries. Import it late: requests takes a tenth of a second to load."""

from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

import torchrepro


def session() -> requests.Session:
    """Retries only requests that are safe to repeat."""
    retry = Retry(3, backoff_factor=0.3, status_forcelist=(500, 502, 503, 504), respect_retry_after_header=False)
    client = requests.Session()
    client.headers["User-Agent"] = f"torchrepro/{torchrepro.__version__}"
    for scheme in ("http://", "https://"):
        client.mount(scheme, HTTPAdapter(max_retries=retry))
    return client


def read_at_most(response: requests.Response, limit: int) -> bytes:
    content = bytearray()
    for chunk in response.iter_content(2**16):
        content += chunk
        if len(content) >= limit:
            break
    return bytes(content[:limit])


def save_at_most(response: requests.Response, file: Path, limit: int) -> None:
    """Stops just past the limit, so that whoever opens the file can tell."""
    with file.open("wb") as output:
        for chunk in response.iter_content(2**20):
            output.write(chunk)
            if output.tell() > limit:
                break
