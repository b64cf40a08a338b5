"""Runs in the container that becomes an overlay: put files into the checkout, and into the installed torch."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import installed


def main(folder: str, checkout: str, mode: str) -> None:
    torch = installed.torch_folder()
    if mode == "on-a-copy":  # Under the host engine, the installed files belong to the image below.
        torch = shutil.copytree(torch, Path(sysconfig.get_path("purelib"), "torch"), copy_function=os.link)
    files = Path(folder, "files")
    changed = [path.relative_to(files) for path in files.rglob("*") if path.is_file()]
    for path in [*map(Path, json.loads(Path(folder, "deleted.json").read_text())), *changed]:
        for target in {Path(checkout) / path, *([torch.parent / path] if path.parts[0] == "torch" else [])}:
            target.unlink(missing_ok=True)
            for compiled in target.parent.glob(f"__pycache__/{target.stem}.*.pyc"):
                compiled.unlink()
            if (files / path).is_file():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(files / path, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
