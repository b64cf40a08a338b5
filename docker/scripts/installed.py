"""What the other scripts need to know about the image that they run in."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

RESOLVED = Path("/etc/torchrepro/resolved.txt")
SYSTEM_LISTS = {
    "rpm": ["rpm", "--query", "--all", "--queryformat", "%{NAME}=%{VERSION}-%{RELEASE}\n"],
    "deb": ["dpkg-query", "--show", "--showformat", "${Package}=${Version}\n"],
}


def torch_folder() -> Path:
    """Without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"torch is not installed for {sys.executable}.")
    return Path(spec.origin).parent


def torch_version(name: str) -> str | None:
    """One value of torch.version."""
    file = torch_folder() / "version.py"
    match = re.search(rf"^{name}\b.*= *['\"](.*)['\"]", file.read_text() if file.exists() else "", re.MULTILINE)
    return match[1] if match else None


def packages() -> dict[str, str]:
    """Each as `source:name`, with its version."""
    listed = (item.metadata for item in reversed(list(importlib.metadata.distributions())))
    found = {f"pip:{item['Name']}": str(item["Version"]) for item in listed}
    for entry in Path(sys.prefix).glob("conda-meta/*-*-*.json"):
        name, version, build = entry.stem.rsplit("-", 2)
        found[f"conda:{name}"] = f"{version}-{build}"
    listings = {"resolved": RESOLVED.read_text() if RESOLVED.exists() else ""}
    for source, command in SYSTEM_LISTS.items():
        if shutil.which(command[0]):
            listings[source] = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for source, listing in listings.items():
        for name, _, version in (line.partition("=") for line in listing.splitlines() if line):
            found[f"{source}:{name}"] = version
    return found
