"""Runs in the toolchain image: compile a commit in the kept build tree, and hand over the wheel."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from buildtree import MANIFEST, BuildTree, installed_by_cmake

LANGUAGES = ("C", "CXX", "CUDA", "HIP")
NO_CACHE = {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1"}  # PyTorch finds them on PATH by itself.


def sccache_counts(env: dict[str, str]) -> dict[str, int]:
    listing = subprocess.run(["sccache", "--show-stats"], env=env, capture_output=True, text=True, check=False).stdout
    return {name: int(count) for name, count in re.findall(r"^Cache (hits|misses) +(\d+)$", listing, re.MULTILINE)}


def ccache_counts(env: dict[str, str]) -> dict[str, int]:
    listing = subprocess.run(["ccache", "--print-stats"], env=env, capture_output=True, text=True, check=False).stdout
    counts = dict(line.split("\t") for line in listing.splitlines() if "\t" in line)
    hits = int(counts.get("direct_cache_hit", 0)) + int(counts.get("preprocessed_cache_hit", 0))
    return {"hits": hits, "misses": int(counts.get("cache_miss", 0))}


def direct_mode_variables(cache: Path, headers: str) -> dict[str, str]:
    """Keep a compiler cache from skipping the preprocessor on the word of a tree that had other headers.

    It would check only the headers that were used then, and so miss a new one that comes before them on the path.
    """
    variables = {"SCCACHE_DIRECT": "false"}
    # In depend mode another key loses the objects too. The first needs none, which keeps those of earlier versions.
    if "CCACHE_DEPEND" in os.environ:
        first = cache / "first-headers"
        if not first.exists():
            first.write_text(headers)
        if first.read_bytes() == headers.encode():
            return variables
    # ccache hashes this variable only for its direct mode, so it still finds an object by the preprocessor's output.
    return variables | {"OBJC_INCLUDE_PATH": f"/torchrepro/headers/{headers}"}


def build_environment(cache: Path, headers: str, no_cache: bool = False) -> tuple[dict[str, str], str]:
    """Return the variables for a build, and the name of the compiler cache that it uses, if any."""
    env = {**os.environ, "CCACHE_DIR": str(cache), "CCACHE_COMPILERCHECK": "content"}
    # PyTorch may find sccache on PATH by itself, and the step's own cache folder does not last.
    env.setdefault("SCCACHE_DIR", str(cache / "sccache"))
    launcher = "sccache" if env.get("SCCACHE_BUCKET") else "ccache"
    if no_cache:
        return env | NO_CACHE, ""
    env |= direct_mode_variables(cache, headers)
    if not shutil.which(launcher):
        if launcher == "sccache":
            print("Warning: the toolchain has no sccache, so the bucket is not used.", flush=True)
        return env, ""
    env |= {f"CMAKE_{language}_COMPILER_LAUNCHER": launcher for language in LANGUAGES}
    env.setdefault("CCACHE_MAXSIZE", "50G")
    env.setdefault("SKIP_SCCACHE_INITIALIZATION", "1")  # Else upstream's script restarts it, and loses the counts.
    subprocess.run([launcher, "--zero-stats"], env=env, stdout=subprocess.DEVNULL, check=False)
    return env, launcher


def hand_over_wheel(tree: Path, out: Path) -> None:
    wheels = list(tree.glob("dist/*.whl"))
    if len(wheels) != 1:
        sys.exit(f"Error: The build left {len(wheels)} wheels in dist/, not one.")
    shutil.move(wheels[0], out / wheels[0].name)


def hand_over_outputs(tree: Path, out: Path, outputs: list[str]) -> None:
    for path in (path for pattern in outputs for path in tree.glob(pattern)):
        copy = out / "outputs" / path.relative_to(tree)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(path, copy, follow_symlinks=False)


def run(command: list[str], tree: BuildTree, env: dict[str, str]) -> None:
    # Windows would look in System32 first, where bash is WSL's.
    program = (sys.platform == "win32" and shutil.which(command[0])) or command[0]
    try:
        with tree.keeping_times():
            code = subprocess.run([program, *command[1:]], cwd=tree.path, env=env, check=False).returncode
    except FileNotFoundError:
        sys.exit(f"Error: The build command {program} does not exist.")
    if code:
        sys.exit(137 if code in (-9, 137) else 1)  # Other codes would read as the engine's own.


def build_wheel(tree: BuildTree, command: list[str], env: dict[str, str]) -> None:
    tree.clear_packaging()
    run(command, tree, env)
    if dead := tree.remove_dead_outputs():
        print(f"Building again without {len(dead)} files that are no longer generated, such as {dead[0]}.", flush=True)
    if touched := tree.touch_includers_of_generated():
        print(f"Building again, since {touched[0]} may include a newly generated header.", flush=True)
    if dead or touched:
        tree.update()
        tree.clear_packaging()
        run(command, tree, env)
    if missing := tree.missing():
        sys.exit(f"Error: An earlier commit generated {missing[0]}, and this build did not.")
    tree.note_built()


def build_in_place(tree: BuildTree, command: list[str], env: dict[str, str]) -> None:
    manifest = tree.path / MANIFEST
    if manifest.exists():
        os.utime(manifest, (0, 0))
    run(command, tree, env)
    # Without an install, torch/lib would still hold another commit's libraries.
    if not (any(name.startswith("torch/") for name in installed_by_cmake(tree.path)) and manifest.stat().st_mtime):
        sys.exit(f"Error: build.incremental must install into torch/, and list the files in {MANIFEST}.")
    if dead := tree.remove_dead_outputs():
        sys.exit(f"Error: {dead[0]} is no longer generated, and may have been used.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name in ("--source", "--tree", "--cache", "--out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--state", required=True, help="the file in --cache that says what the tree holds")
    parser.add_argument("--key", default="", help="names the toolchain and flags that the kept objects came from")
    parser.add_argument("--against-torch", action="store_true", help="first install the wheels in --out")
    parser.add_argument("--empty", action="store_true", help="start from an empty tree")
    parser.add_argument("--no-cache", action="store_true")
    parser.add_argument("--output", action="append", default=[])
    parser.add_argument("--incremental", action="append", help="a word of the command that builds with no wheel")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    tree = BuildTree(options.source, options.tree, options.cache / options.state, options.key)
    if options.empty:
        tree.forget()
    tree.update()
    if options.against_torch and any(options.out.glob("*.whl")):  # With none, the image has torch already.
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--ignore-installed"]
        subprocess.run([*install, *options.out.glob("*.whl")], check=True)

    # A package also includes torch's headers, and the wheel's name has their commit.
    headers = "".join([tree.header_list(), *sorted(wheel.name for wheel in options.out.glob("*.whl"))])
    env, launcher = build_environment(options.cache, headers, options.no_cache)
    try:
        if options.incremental and tree.state.configured:
            build_in_place(tree, options.incremental, env)
        else:
            build_wheel(tree, options.command, env)
            hand_over_wheel(tree.path, options.out)
    finally:
        if launcher:
            counts = (ccache_counts if launcher == "ccache" else sccache_counts)(env)
            (options.out / "cache.json").write_text(json.dumps(counts))
    hand_over_outputs(tree.path, options.out, options.output)


if __name__ == "__main__":
    main()
