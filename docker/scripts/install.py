"""Runs in the container that becomes the commit image: add the sources and torch, and list what is installed."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import installed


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
    (options.out / "packages.json").write_text(json.dumps(installed.packages()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
