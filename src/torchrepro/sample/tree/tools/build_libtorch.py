"""Compile the kernels into build/lib/libtorch.so, reusing the objects whose inputs are unchanged."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path("aten/src/ATen/native")
LIBRARY = Path("build/lib/libtorch.so")
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
LAUNCHER = shlex.split(os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", ""))
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-Iaten/src", "-I."]


def digest(name):
    path = Path(name)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def describe_toolchain():
    """What every object depends on. Header names count, because a new header can shadow an old one."""
    version = subprocess.run([*COMPILER, "--version"], capture_output=True, text=True, check=True).stdout
    return [version, *COMPILER, *FLAGS, *sorted(str(header) for header in Path("aten").rglob("*.h"))]


def is_current(stamp, toolchain):
    """Compare contents, not times: a checkout may move to an older commit."""
    try:
        recorded = json.loads(stamp.read_text())
    except (OSError, ValueError):
        return False
    return recorded["toolchain"] == toolchain and all(digest(name) == old for name, old in recorded["inputs"].items())


def compile_source(source, toolchain):
    target = Path("build", f"{source}.o")
    stamp, depfile = target.with_suffix(".json"), target.with_suffix(".d")
    if target.is_file() and is_current(stamp, toolchain):
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)  # An interrupted compile must not look finished.
    print(f"Building CXX object {target}\n", end="", flush=True)
    subprocess.run([*LAUNCHER, *COMPILER, *FLAGS, "-MMD", "-MF", depfile, "-c", source, "-o", target], check=True)
    inputs = shlex.split(depfile.read_text().partition(": ")[2].replace("\\\n", " "))
    stamp.write_text(json.dumps({"toolchain": toolchain, "inputs": {name: digest(name) for name in inputs}}))
    return target


def main():
    for stale in (LIBRARY, *Path("dist").glob("*.whl")):
        stale.unlink(missing_ok=True)
    toolchain = describe_toolchain()
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        objects = list(pool.map(lambda source: compile_source(source, toolchain), sorted(SOURCES.rglob("*.cpp"))))
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    print(f"Linking CXX shared library {LIBRARY}", flush=True)
    subprocess.run([*COMPILER, "-shared", *objects, "-o", LIBRARY], check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"FAILED: {shlex.join(map(str, error.cmd))}")
