"""Install packages into a suite's image, without ever replacing its torch."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def name_of(requirement: str) -> str:
    found = re.match(r"[A-Za-z0-9][\w.-]*", requirement.strip())
    return re.sub(r"[-_.]+", "-", found[0]).lower() if found else ""


def versions() -> dict[str, str]:
    importlib.invalidate_caches()
    listed = reversed(list(importlib.metadata.distributions()))
    return {name_of(item.metadata["Name"] or ""): item.version for item in listed}


class Pip:
    """`held` has the versions that an earlier install of the same layer got, so that only PyTorch differs."""

    def __init__(self, cwd: Path, env: dict[str, str], held: dict[str, str], cache: Path | None = None) -> None:
        self.cwd, self.held = cwd, held
        # The image keeps the recipe, so a value that may not be stored comes with our own environment.
        self.env = {**os.environ, **{key: value for key, value in env.items() if not value.startswith("<not stored: ")}}
        self.cache = [f"--cache-dir={cache}"] if cache else ["--no-cache-dir"]

    def attempt(self, *arguments: str) -> bool:
        importlib.invalidate_caches()
        if importlib.util.find_spec("pip") is None:  # An image of --torch has none.
            subprocess.run([sys.executable, "-m", "ensurepip", "--default-pip"], cwd="/", check=False)
        command = [sys.executable, "-m", "pip", "install", *self.cache, "--disable-pip-version-check", *arguments]
        return not subprocess.run(command, cwd=self.cwd, env=self.env, check=False).returncode

    def put(self, *wheels: str) -> None:
        """Left to itself, pip keeps an installed package of the same version."""
        if not self.attempt("--force-reinstall", "--no-deps", *wheels):
            sys.exit("pip failed.")

    def install(self, wanted: list[str]) -> None:
        """The versions that are held give way only if they must: first those that are asked for by name, then all."""
        named = set(map(name_of, wanted))
        others = {name: version for name, version in self.held.items() if name not in named}
        present, tried = versions(), []
        # One that is there in another version may be asked for by nothing that pip looks at.
        stale = [name for name, version in self.held.items() if present.get(name, version) != version]
        for held in (self.held, others, {}) if wanted else ():
            if held in tried:
                continue
            tried.append(held)
            with tempfile.TemporaryDirectory() as folder:
                pins = {**held, "torch": present["torch"]}
                Path(folder, "pins.txt").write_text("".join(f"{name}=={pins[name]}\n" for name in pins))
                if self.attempt(f"--constraint={Path(folder, 'pins.txt')}", *wanted, *(held.keys() & stale)):
                    return
        if wanted:
            sys.exit("pip failed.")
