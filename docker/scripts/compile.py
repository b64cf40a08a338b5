"""Runs in the toolchain image: bring the kept build tree up to the commit, compile it, and hand over the wheel."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

KEPT = "build"
LANGUAGES = ("C", "CXX", "CUDA", "HIP")


def remove(path: Path) -> None:
    if sys.platform == "win32" and path.exists():  # It refuses to delete read-only files, which git's objects are.
        for entry in (path, *path.rglob("*")):
            entry.chmod(0o700)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def signature(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_mode, status.st_size, status.st_mtime_ns


def mirror(source: Path, tree: Path, keep: str = "") -> None:
    """Make `tree` equal `source`, which also undoes hipify. Unchanged files keep their times."""
    wanted = {entry.name: entry for entry in source.iterdir() if entry.name != keep}
    for entry in tree.iterdir():
        if entry.name not in wanted and entry.name != keep:
            remove(entry)
    for name, entry in wanted.items():
        copy = tree / name
        if entry.is_dir() and not entry.is_symlink():
            if copy.is_symlink() or not copy.is_dir():
                remove(copy)
                copy.mkdir()
            mirror(entry, copy)
        elif not os.path.lexists(copy) or signature(copy) != signature(entry):
            remove(copy)
            shutil.copy2(entry, copy, follow_symlinks=False)


def sccache_counts(env: dict[str, str]) -> dict[str, int]:
    listing = subprocess.run(["sccache", "--show-stats"], env=env, capture_output=True, text=True, check=False).stdout
    return {name: int(count) for name, count in re.findall(r"^Cache (hits|misses) +(\d+)$", listing, re.MULTILINE)}


def ccache_counts(env: dict[str, str]) -> dict[str, int]:
    listing = subprocess.run(["ccache", "--print-stats"], env=env, capture_output=True, text=True, check=False).stdout
    counts = dict(line.split("\t") for line in listing.splitlines() if "\t" in line)
    hits = int(counts.get("direct_cache_hit", 0)) + int(counts.get("preprocessed_cache_hit", 0))
    return {"hits": hits, "misses": int(counts.get("cache_miss", 0))}


def hand_over(tree: Path, out: Path, outputs: list[str]) -> None:
    wheels = list(tree.glob("dist/*.whl"))
    if len(wheels) != 1:
        sys.exit(f"The build left {len(wheels)} wheels in dist/, not one.")
    shutil.move(wheels[0], out / wheels[0].name)
    for path in (path for pattern in outputs for path in tree.glob(pattern)):
        copy = out / "outputs" / path.relative_to(tree)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(path, copy, follow_symlinks=False)


def main() -> int:
    parser = argparse.ArgumentParser()
    for name in ("--source", "--tree", "--cache", "--out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--key", help="names the toolchain and flags that the kept objects came from")
    parser.add_argument("--against-torch", action="store_true", help="first install the wheels in --out")
    parser.add_argument("--clean", action="store_true")
    parser.add_argument("--output", action="append", default=[])
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()

    stamp = options.tree / KEPT / ".torchrepro-key"
    if options.clean or not stamp.is_file() or stamp.read_text() != options.key:
        remove(options.tree / KEPT)
    mirror(options.source, options.tree, keep=KEPT)
    stamp.parent.mkdir(exist_ok=True)
    stamp.write_text(options.key or "")
    if options.against_torch:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--ignore-installed"]
        subprocess.run([*install, *options.out.glob("*.whl")], check=True)

    env = {**os.environ, "CCACHE_DIR": str(options.cache), "CCACHE_COMPILERCHECK": "content"}
    launcher = "sccache" if env.get("SCCACHE_BUCKET") else "ccache"
    cached = bool(shutil.which(launcher)) and not options.clean
    if cached:
        env |= {f"CMAKE_{language}_COMPILER_LAUNCHER": launcher for language in LANGUAGES}
        env.setdefault("CCACHE_MAXSIZE", "50G")
        env.setdefault("SKIP_SCCACHE_INITIALIZATION", "1")  # Else upstream's script restarts it, and loses the counts.
        subprocess.run([launcher, "--zero-stats"], env=env, stdout=subprocess.DEVNULL, check=False)
    elif options.clean:
        env |= {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1"}  # PyTorch finds them on PATH by itself.
    elif launcher == "sccache":
        print("Warning: the toolchain has no sccache, so the bucket is not used.", flush=True)

    if sys.platform == "win32":  # It would look in System32 first, where bash is WSL's.
        options.command[0] = shutil.which(options.command[0]) or options.command[0]
    try:
        code = subprocess.run(options.command, cwd=options.tree, env=env, check=False).returncode
    except FileNotFoundError:
        sys.exit(f"The build command {options.command[0]} does not exist.")
    if cached:
        (options.out / "cache.json").write_text(
            json.dumps((ccache_counts if launcher == "ccache" else sccache_counts)(env))
        )
    if code:
        # Other codes would read as the engine's own.
        return 137 if code in (-9, 137) else 1
    hand_over(options.tree, options.out, options.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
