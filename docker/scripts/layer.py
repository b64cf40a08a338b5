"""Runs in the container that becomes a suite's image: add its checkout, its packages and the libraries under test.

apply GIVEN KEPT SUITE CACHE    make the layer from what is given
edit GIVEN KEPT SUITE CACHE     change sources that need no build
put FOLDER                      install its wheels over the image's own copies
export KEPT TARGET              copy out what the layer was made from
"""

from __future__ import annotations

import filecmp
import json
import shutil
import sys
from pathlib import Path

import installed
import project
from layer_pip import Pip, name_of, versions
from loaded import is_copy_of

HELD = "held.json"
# A check needs these, and runs without our scripts' folder.
_FOR_CHECKS = ("project.py", "layer_pip.py", "installed.py", "with_files.py")


def read_held(folder: Path) -> dict[str, str]:
    return dict(json.loads((folder / HELD).read_text())) if (folder / HELD).exists() else {}


def install(given: Path, suite: Path, held: dict[str, str], cache: Path) -> str:
    recipe = json.loads((given / "recipe.json").read_text())
    wheels, inputs = sorted(map(str, given.glob("packages/*.whl"))), recipe.get("inputs")
    pip = Pip(suite if suite.exists() else Path("/"), recipe["env"], held, cache / "pip" if inputs else None)
    before, torch = versions(), installed.torch_folder()
    if wheels:
        pip.put(*wheels)
    own = {name for name, version in versions().items() if before.get(name) != version}
    wanted = [*wheels, *recipe["pip"], *(f"--requirement={file}" for file in recipe["requirements"])]
    how = "built"
    if inputs:
        how = project.install(suite, given, pip, wanted, cache / inputs)
    else:
        pip.install(wanted)
    after = versions()
    if (after["torch"], installed.torch_folder()) != (before["torch"], torch):
        sys.exit("That replaced the torch under test.")
    own |= {name_of(wheel.name.partition("-")[0]) for wheel in given.glob("made/*.whl")} | {"pip"}
    changed = {name: version for name, version in after.items() if name in held or before.get(name) != version}
    (given / HELD).write_text(json.dumps({name: changed[name] for name in sorted(changed.keys() - own)}))
    return how


def replace_copies(library: Path) -> None:
    """In place, because a wheel finds its libraries by paths that come before LD_LIBRARY_PATH."""
    packages = installed.torch_folder().parent
    copies = {path.resolve() for path in packages.rglob(f"{library.name}*") if is_copy_of(library.name, path.name)}
    if not copies:
        sys.exit(f"No package in {packages} has a {library.name}.so to replace.")
    for copy in copies:
        copy.unlink(missing_ok=True)
        shutil.copyfile(library, copy)
        copy.chmod(0o755)


def apply(given: Path, kept: Path, suite: Path, cache: Path) -> None:
    held = read_held(given)
    for folder in (suite, kept):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(given, kept, symlinks=True)
    (kept / "scripts").mkdir()
    for name in _FOR_CHECKS:
        shutil.copyfile(Path(__file__).with_name(name), kept / "scripts" / name)
    if (given / "suite").exists():
        shutil.copytree(given / "suite", suite, symlinks=True)
    how = install(kept, suite, held, cache)
    for library in kept.glob("libraries/*"):
        replace_copies(library)
    print(f"\n{how}")


def files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


def edit(given: Path, kept: Path, suite: Path, cache: Path) -> None:
    """What is given is either all the sources, or some files and a list of those to delete."""
    new, listed = files_in(given / "suite"), given / "deleted.json"
    deleted = map(Path, json.loads(listed.read_text())) if listed.exists() else files_in(kept / "suite") - new
    changed = [
        path
        for path in new
        if not ((kept / "suite" / path).is_file() and filecmp.cmp(given / "suite" / path, kept / "suite" / path, False))
    ]
    for path, content in [*((path, None) for path in deleted), *((path, given / "suite" / path) for path in changed)]:
        for root in (suite, kept / "suite"):
            change(root, path, content)
    recipe = json.loads((kept / "recipe.json").read_text())
    if not recipe.get("inputs") or project.follow_edits(suite, kept, Pip(suite, recipe["env"], {})):
        print("\nbuilt")
        return
    shutil.rmtree(suite)
    shutil.copytree(kept / "suite", suite, symlinks=True)
    print(f"\n{install(kept, suite, read_held(kept), cache)}")


def change(root: Path, path: Path, content: Path | None) -> None:
    target = root / path
    mode = target.stat().st_mode if target.is_file() else None
    target.unlink(missing_ok=True)
    shutil.rmtree(target.parent / "__pycache__", ignore_errors=True)
    if content:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(content, target)
        target.chmod(mode or content.stat().st_mode)
        return
    for folder in list(path.parents)[:-1]:  # Python would import an empty folder as a package.
        if (root / folder).is_dir() and not any((root / folder).iterdir()):
            (root / folder).rmdir()


def export(kept: Path, target: Path) -> None:
    def results(folder: str, _names: list[str]) -> list[str]:
        return ["made", "scripts", project.UNBUILT] if Path(folder) == kept else []

    shutil.copytree(kept, target, symlinks=True, ignore=results, dirs_exist_ok=True)


if __name__ == "__main__":
    action, source, *rest = sys.argv[1:]
    if action == "put":
        Pip(Path("/"), {}, {}).put(*map(str, Path(source).glob("*.whl")))
    elif action == "export":
        export(Path(source), Path(rest[0]))
    elif action == "edit":
        edit(Path(source), *map(Path, rest))
    else:
        apply(Path(source), *map(Path, rest))
