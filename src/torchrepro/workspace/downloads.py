"""Downloads that torchrepro makes itself, on the platform's network."""

import os
from pathlib import Path

from torchrepro.util.web import Downloader
from torchrepro.workspace.context import Context


def downloader(context: Context, fix: str) -> Downloader:
    """It trusts the usual authorities too, since a bundle for a private index need not know GitHub's."""
    if not context.network.ca_bundle:
        return Downloader(fix)
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    usual = Path(os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH)
    both = context.lease.scratch / "authorities.pem"
    both.write_bytes(context.network.ca_bundle + (b"\n" + usual.read_bytes() if usual.is_file() else b""))
    return Downloader(fix, both)
