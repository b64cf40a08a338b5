"""Runs in a Python of the host's, and writes nothing: print where it finds packages, and a hash of its torch."""

import hashlib
import importlib.util
import json
import os
import platform
import sys
import sysconfig


def stamps(folder: str) -> "list[tuple[str, int, int]]":
    """The size and time of each file, which tell an edit as well as its content would, and far sooner."""
    found = []
    for entry in os.scandir(folder):
        if not entry.is_dir():
            status = entry.stat(follow_symlinks=False)
            found.append((entry.path, status.st_size, status.st_mtime_ns))
        elif entry.name not in ("__pycache__", "include", "csrc"):
            found += stamps(entry.path)
    return found


def main() -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("It is Python " + platform.python_version() + ".")
    sites = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    folders = [*sites, os.path.join(sys.prefix, "conda-meta")]  # noqa: PTH118
    names = [sorted(set(os.listdir(one)) - {"__pycache__"}) for one in folders if os.path.isdir(one)]  # noqa: PTH112, PTH208
    spec = importlib.util.find_spec("torch")
    files = sorted(stamps(os.path.dirname(spec.origin))) if spec and spec.origin else []  # noqa: PTH120
    description = {
        "version": platform.python_version(),
        "sites": sites,
        "scripts": sysconfig.get_path("scripts"),
        "has_torch": bool(files),
        "digest": hashlib.sha256(repr((sys.version, names, files)).encode()).hexdigest(),
    }
    print("\n" + json.dumps(description))


if __name__ == "__main__":
    main()
