"""Runs in any PyTorch image: list its Python packages, copy some out, or put another image's in their place."""

import argparse
import importlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path

import distributions
import installed
import overlay

_SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec' .*python.*(\n' ''')?|.*/python[\d.]*)\n")


def describe() -> dict[str, object]:
    return {
        "python": platform.python_version(),
        "abi": f"cp{sys.version_info[0]}{sys.version_info[1]}{getattr(sys, 'abiflags', '')}",
        "platform": sysconfig.get_platform(),
        "glibc": platform.libc_ver()[1],
        "toolkits": {name: version for name in ("cuda", "hip") if (version := installed.torch_version(name))},
        "packages": {name: copies[0].description() for name, copies in distributions.by_name().items()},
    }


def export(folder: Path, names: list[str]) -> None:
    """Each package's files by number, and where they go from site-packages, so that the prefix may differ."""
    found = distributions.by_name()
    for name in names:
        package = found[name][0]
        bytecode = {Path(cache_from_source(str(file))) for file in package.files if file.suffix == ".py"}
        files = sorted(file for file in package.files | bytecode if file.is_file())
        (folder / name).mkdir()
        for number, file in enumerate(files):
            shutil.copy2(file, folder / name / str(number))  # Bytecode is valid only with its source's time.
        (folder / name / "paths.json").write_text(json.dumps([os.path.relpath(file, package.site) for file in files]))


def remove(found: dict[str, list[distributions.Package]], names: list[str]) -> None:
    """A file that a package which stays has too is kept, as nvidia/__init__.py is."""
    staying = {file for name in found.keys() - names for package in found[name] for file in package.files}
    going = {file for name in names for package in found.get(name, ()) for file in package.files}
    for file in sorted(going - staying):
        if file.is_symlink() or file.is_file():
            overlay.delete(Path(file.anchor), file.relative_to(file.anchor))


def shebang() -> str:
    """The kernel takes no space in it, and no long path."""
    if " " not in sys.executable and len(sys.executable) < 125:
        return f"#!{sys.executable}\n"
    return f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n"


def put(exported: Path, site: Path, within: Path) -> None:
    paths = json.loads((exported / "paths.json").read_text())
    targets = [Path(os.path.normpath(site / path)) for path in paths]
    for number, target in enumerate(targets):
        if not target.is_relative_to(within):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # It may be a link.
        shutil.copy2(exported / str(number), target)
        if target.parent.name == "bin" and (line := _SHEBANG.match(content := target.read_bytes())):
            target.write_bytes(os.fsencode(shebang()) + content[line.end() :])


def install(wheel: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed", "--no-compile"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if subprocess.run([*pip, wheel], env=env, check=False).returncode:
        sys.exit("pip failed.")


def has_taken(package: distributions.Package | None, version: str | None) -> bool:
    """Python finds that version, and no other copy of its modules comes first."""
    if package is None or version is None:
        return package is None and version is None
    specs = (
        PathFinder.find_spec(name, distributions.SEARCH_PATH) for name in package.modules - sys.stdlib_module_names
    )
    origins = [Path(spec.origin) for spec in specs if spec and spec.origin]
    return package.header("Version") == version and all(origin.is_relative_to(package.site) for origin in origins)


def lay(folder: Path, wanted: dict[str, str | None], wheel: Path | None, on_a_copy: bool) -> list[str]:
    """`wanted` has each package's version, or None to remove it. Returns those whose swap did not take."""
    found, own = distributions.by_name(), Path(sysconfig.get_path("purelib"))
    if not on_a_copy:
        remove(found, list(wanted))
    from_wheel = distributions.canonical(wheel.name.partition("-")[0]) if wheel else None
    for name in (name for name, version in wanted.items() if version is not None and name != from_wheel):
        site = own if on_a_copy or name not in found else found[name][0].site
        put(folder / name, site, Path(sys.prefix if on_a_copy else site.anchor))
    if wheel:
        install(wheel)
    importlib.invalidate_caches()
    now = {name: copies[0] for name, copies in distributions.by_name().items()}
    return [name for name, version in wanted.items() if not has_taken(now.get(name), version)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=("describe", "export", "lay"))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--packages", type=json.loads, help="names and versions")
    parser.add_argument("--wheel", type=Path, help="one of the packages, in place of the folder's copy")
    parser.add_argument("--on-a-copy", action="store_true", help="the installed files belong to the image below")
    options = parser.parse_args()

    if options.action == "describe":
        print("\n" + json.dumps(describe()))
    elif options.action == "export":
        export(options.folder, list(options.packages))
    else:
        print("\n" + json.dumps(lay(options.folder, options.packages, options.wheel, options.on_a_copy)))


if __name__ == "__main__":
    main()
