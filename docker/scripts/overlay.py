"""Runs in the container that becomes an overlay: put files into the checkout, and into the installed torch."""

import argparse
import json
import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import buildtree
import installed

_PACKAGES = ("torch", "functorch")
_BLOCK = 2**16


def note(path: Path) -> None:
    """Add what is about to change to the journal, in a container that outlasts this step. See engine/undo.py."""
    if journal := os.environ.get("TORCHREPRO_JOURNAL"):
        path = next((folder for folder in reversed(path.parents) if not folder.is_dir()), path)
        Path(journal).mkdir(exist_ok=True)
        entry = Path(journal, str(sum(1 for _ in Path(journal).iterdir())))
        entry.mkdir()
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, entry / "old", symlinks=True)
        elif os.path.lexists(path):
            shutil.copy2(path, entry / "old", follow_symlinks=False)
        (entry / "draft").write_bytes(os.fsencode(path))
        (entry / "draft").rename(entry / "path")


def delete(root: Path, path: Path) -> None:
    """With the folders that it leaves empty, which Python would import as packages."""
    if not os.path.lexists(root / path):
        return
    note(root / path)
    (root / path).unlink()
    forget_bytecode(root / path)
    for folder in (root / parent for parent in list(path.parents)[:-1]):
        if {entry.name for entry in folder.iterdir()} - {"__pycache__"}:
            return
        note(folder)
        shutil.rmtree(folder)


def forget_bytecode(file: Path) -> None:
    if file.suffix == ".py":
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            compiled.unlink()


def put(source: Path, target: Path) -> None:
    """As a new file with the old one's mode. The old one may be a hard link into another image."""
    mode = target.stat().st_mode if target.is_file() else None
    note(target)
    buildtree.remove(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if mode:
        target.chmod(mode)
    forget_bytecode(target)


def is_packaged(path: Path, *roots: Path) -> bool:
    """As find_packages() decides it. The checkout of a published wheel's image has only the files laid so far."""
    return path.suffix == ".py" and all(
        "." not in folder.name and any((root / folder / "__init__.py").is_file() for root in roots)
        for folder in list(path.parents)[:-1]
    )


def lay_sources(folder: Path, checkout: Path, site: Path) -> None:
    files = folder / "files"
    changed = [path.relative_to(files) for path in files.rglob("*") if path.is_file()]
    for path in map(Path, json.loads((folder / "deleted.json").read_text())):
        delete(checkout, path)
        if path.parts[0] == "torch":
            delete(site, path)
    for path in changed:
        put(files / path, checkout / path)
    targets = {(checkout / path).resolve() for path in changed}
    links = (path for path in checkout.glob("torch/**/*") if path.is_symlink() and path.resolve() in targets)
    for path in (*changed, *(link.relative_to(checkout) for link in links)):  # A wheel has a copy in place of a link.
        if path.parts[0] == "torch" and ((site / path).is_file() or is_packaged(path, checkout, site)):
            put(checkout / path, site / path)


def differs(one: Path, other: Path) -> bool:
    """filecmp reads 8 kB at a time, and a library has hundreds of megabytes."""
    with one.open("rb", buffering=0) as first, other.open("rb", buffering=0) as second:
        while (block := first.read(_BLOCK)) == second.read(_BLOCK):
            if not block:
                return False
    return True


def lay_built(tree: Path, checkout: Path, site: Path) -> None:
    """Of what CMake installed in the build tree, the files that the wheel has too, where they differ."""
    # setup.py gives this one another name.
    renamed = {"functorch/functorch.so": f"functorch/_C{sysconfig.get_config_var('EXT_SUFFIX')}"}
    built = [name for name in buildtree.installed_by_cmake(tree, checkout) if name.startswith(_PACKAGES)]

    def lay(name: str) -> None:
        target = site / renamed.get(name, name)
        if target.is_file() and differs(tree / name, target):
            put(tree / name, target)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lay, {*built, "torch/version.py"}))


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("folder", "checkout", "--tree", "--out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--on-a-copy", action="store_true", help="the installed files belong to the image below")
    options = parser.parse_args()

    site = installed.torch_folder().parent
    if options.on_a_copy:
        below, site = site, Path(sysconfig.get_path("purelib"))
        for package in (name for name in _PACKAGES if (below / name).is_dir()):
            shutil.copytree(below / package, site / package, copy_function=os.link)
    lay_sources(options.folder, options.checkout, site)
    if options.tree:
        lay_built(options.tree, options.checkout, site)
        if (options.out / "outputs").exists():
            shutil.copytree(options.out / "outputs", options.checkout, symlinks=True, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
