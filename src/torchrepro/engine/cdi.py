"""Read the Container Device Interface (CDI) files, which tell podman the devices behind a GPU's name."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))  # A later one wins.


@dataclass(frozen=True)
class Spec:
    """One CDI file."""

    path: Path
    text: str
    version: str
    devices: Mapping[str, tuple[str, ...]]  # By name, the host's paths of the driver's nodes that it passes in.


def specs(kind: str) -> list[Spec]:
    """Read the files that offer this kind of device. Like podman, it skips one that it cannot read."""
    paths = [path for folder in FOLDERS for path in sorted(folder.glob("*")) if path.suffix in (".json", ".yaml")]
    found = []
    for path in paths:
        with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError, AttributeError):
            text = path.read_text()
            if kind not in text:
                continue
            # BaseLoader keeps every name as text: the MIG instance 1:0 would be read as the number 60.
            content = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
            if content["kind"] == kind:
                devices = {str(device["name"]): _nodes(device) for device in content["devices"]}
                found.append(Spec(path, text, str(content["cdiVersion"]), devices))
    return found


def _nodes(device: Any) -> tuple[str, ...]:
    nodes = device.get("containerEdits", {}).get("deviceNodes") or ()
    return tuple(node.get("hostPath") or node["path"] for node in nodes if node["path"].startswith("/dev/nvidia"))
