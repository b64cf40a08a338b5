"""Runs in any PyTorch image: print its test names, torch and packages, and the variables that reach its Python."""

import ast
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import installed


def main(checkout: str, tests: str = "required") -> None:
    discover, listing = Path(checkout, "tools", "testing", "discover_tests.py"), "[]"
    if discover.exists():
        listing = subprocess.run([sys.executable, discover], stdout=subprocess.PIPE, text=True, check=True).stdout
    elif tests == "required":
        sys.exit(f"{discover} does not exist.")
    commit = installed.torch_version("git_version") or ""
    prefix = os.environ.get("FOUND_PREFIX")
    description = {
        "tests": ast.literal_eval(listing),
        "torch": {
            "version": installed.torch_version("__version__"),
            "commit": commit if re.fullmatch("[0-9a-f]{40}", commit) else None,
            "cuda": installed.torch_version("cuda"),
            "hip": installed.torch_version("hip"),
        },
        "env": {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CONDA_PREFIX": prefix} if prefix else {},
        "python": platform.python_version(),
        "packages": installed.packages(),
    }
    print("\n" + json.dumps(description))


if __name__ == "__main__":
    main(*sys.argv[1:])
