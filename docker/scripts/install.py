"""Runs in the container that becomes the commit image: add the sources and torch, and list what is installed."""

import argparse
import importlib.metadata
import json
import shutil
import subprocess
import sys
from pathlib import Path

RESOLVED = Path("/etc/torchrepro/resolved.txt")
SYSTEM_LISTS = {
    "rpm": ["rpm", "--query", "--all", "--queryformat", "%{NAME}=%{VERSION}-%{RELEASE}\n"],
    "deb": ["dpkg-query", "--show", "--showformat", "${Package}=${Version}\n"],
}


def packages() -> dict[str, str]:
    """Each as `source:name`, with its version."""
    found = {f"pip:{item.name}": item.version for item in reversed(list(importlib.metadata.distributions()))}
    for entry in Path(sys.prefix).glob("conda-meta/*-*-*.json"):
        name, version, build = entry.stem.rsplit("-", 2)
        found[f"conda:{name}"] = f"{version}-{build}"
    listings = {"resolved": RESOLVED.read_text() if RESOLVED.exists() else ""}
    for source, command in SYSTEM_LISTS.items():
        if shutil.which(command[0]):
            listings[source] = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for source, listing in listings.items():
        found |= {f"{source}:{line.partition('=')[0]}": line.partition("=")[2] for line in listing.splitlines() if line}
    return found


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("--source", "--out", "--checkout"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()

    without_history = shutil.ignore_patterns(".git")
    shutil.copytree(options.source, options.checkout, symlinks=True, ignore=without_history, dirs_exist_ok=True)
    if (options.out / "outputs").exists():
        shutil.copytree(options.out / "outputs", options.checkout, symlinks=True, dirs_exist_ok=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-cache-dir", "--ignore-installed"]
    quietly = ["--disable-pip-version-check", "--quiet"]
    if subprocess.run([*pip, *quietly, *options.out.glob("*.whl")], check=False).returncode:
        return 1
    (options.out / "packages.json").write_text(json.dumps(packages()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
