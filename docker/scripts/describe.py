"""Runs in any PyTorch image: print its test names, its commit, and the variables that reach its Python."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path


def built_commit() -> str | None:
    """Without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    version_file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    if version_file is None or not version_file.exists():
        return None
    match = re.search(r"git_version\b.*?['\"]([0-9a-f]{40})['\"]", version_file.read_text())
    return match[1] if match else None


def main(checkout: str, conda_prefix: str = "") -> None:
    discover = Path(checkout, "tools", "testing", "discover_tests.py")
    if not discover.exists():
        sys.exit(f"{discover} does not exist.")
    listing = subprocess.run([sys.executable, discover], stdout=subprocess.PIPE, text=True, check=True).stdout
    env = {"PATH": f"{conda_prefix}/bin:{os.environ['PATH']}", "CONDA_PREFIX": conda_prefix} if conda_prefix else {}
    print("\n" + json.dumps({"tests": ast.literal_eval(listing), "commit": built_commit(), "env": env}))


if __name__ == "__main__":
    main(*sys.argv[1:])
