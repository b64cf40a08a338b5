"""Store a file, such as a record, as an image of one layer. Every registry takes that, and every engine can pull it."""

import gzip
import io
import json
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torchrepro.engine.base import KIND_LABEL
from torchrepro.registry.api import MANIFEST, Api, digest_of_bytes
from torchrepro.util.errors import UsageError

# podman compresses with zstd where containers.conf says so.
if sys.version_info >= (3, 14):
    import tarfile
else:
    from backports.zstd import tarfile

_FILE = "record.zip"
_FIX = "Delete that tag, or pass --fresh."


def push_file(api: Api, file: Path, tag: str, scratch: Path) -> None:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive, file.open("rb") as content:
        member = tarfile.TarInfo(_FILE)
        member.size = file.stat().st_size
        archive.addfile(member, content)
    config = {
        "created": datetime.now(UTC).isoformat(),
        "architecture": "amd64",
        "os": "linux",
        "config": {"Labels": {KIND_LABEL: "record"}},
        "rootfs": {"type": "layers", "diff_ids": [digest_of_bytes(layer.getvalue())]},
    }
    parts = {"config.v1+json": json.dumps(config).encode(), "layer.v1.tar+gzip": gzip.compress(layer.getvalue(), 6)}
    blobs: dict[Path, dict[str, Any]] = {}
    for kind, part in parts.items():
        (scratch / kind).write_bytes(part)
        media_type = f"application/vnd.oci.image.{kind}"
        blobs[scratch / kind] = {"mediaType": media_type, "digest": digest_of_bytes(part), "size": len(part)}
    first, *layers = blobs.values()
    api.put(tag, {"schemaVersion": 2, "mediaType": MANIFEST, "config": first, "layers": layers}, blobs)


def read_file(api: Api, manifest: dict[str, Any], ref: str, file: Path, max_bytes: int) -> None:
    """Write the file that an image holds. Raises UsageError if it is another kind of image."""
    too_large = UsageError(f"{ref} is larger than the limit for a record.", _FIX)
    try:
        layer = manifest["layers"][-1]
        if layer["size"] > max_bytes:
            raise too_large
        with tarfile.open(fileobj=io.BytesIO(api.blob(layer["digest"], layer["size"]))) as archive:
            member = archive.next()
            if member is None or member.name != _FILE or not member.isfile():
                raise LookupError
            if member.size > max_bytes:
                raise too_large
            with file.open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), copy)
    except (tarfile.TarError, EOFError, LookupError, TypeError):
        raise UsageError(f"{ref} is not a record.", _FIX) from None
