"""Runs in any PyTorch image: print the hash of each source file, as the tests would see it."""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import installed


def files_in(folder: Path, skipped: tuple[str, ...], is_top: bool) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.is_file():
            yield entry
        # Under the host engine, the top folders are links.
        elif entry.is_dir() and entry.name not in skipped and (is_top or not entry.is_symlink()):
            yield from files_in(entry, skipped, False)


def main(checkout: str, *skipped: str) -> None:
    site = installed.torch_folder().parent
    # hipify rewrites a few installed files, which does not make the developer's own ones edits.
    prefix = () if installed.torch_version("hip") else ("torch/",)
    hashes = {}
    for file in files_in(Path(checkout), skipped, True):
        path = file.relative_to(checkout).as_posix()
        is_installed = path.startswith(prefix) and path.endswith(".py") and (site / path).is_file()
        hashes[path] = hashlib.sha256((site / path if is_installed else file).read_bytes()).hexdigest()
    print("\n" + json.dumps(hashes))


if __name__ == "__main__":
    main(*sys.argv[1:])
