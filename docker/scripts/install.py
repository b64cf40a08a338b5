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
    parser.add_argument("--index", help="for a published wheel and its dependencies")
    parser.add_argument("--requirement", action="append", default=[])
    options = parser.parse_args()

    without_history = shutil.ignore_patterns(".git")
    shutil.copytree(options.source, options.checkout, symlinks=True, ignore=without_history, dirs_exist_ok=True)
    if (options.out / "outputs").exists():
        shutil.copytree(options.out / "outputs", options.checkout, symlinks=True, dirs_exist_ok=True)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "--disable-pip-version-check",
        "--progress-bar=off",
    ]
    pip += ["--pre", f"--index-url={options.index}"] if options.index else ["--no-index"]
    wanted = [*options.requirement, *options.out.glob("*.whl")]
    # The first call installs torch even if this Python has one; the second adds what it depends on.
    for flags in (["--no-deps", "--ignore-installed"], *([[]] if options.index else [])):
        if subprocess.run([*pip, *flags, *wanted], check=False).returncode:
            return 1
    (options.out / "packages.json").write_text(json.dumps(installed.packages()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
