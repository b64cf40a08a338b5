"""Configure, generate, compile and install into torch/, redoing only what looks out of date."""

import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path.cwd()))

from tools.setup_helpers.cmake import configure
from tools.setup_helpers.files import is_current
from torchgen.gen import FUNCTIONS, generate

LIBRARY = Path("build/lib/libtorch.so")
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
LAUNCHER = shlex.split(os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", ""))
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-Iaten/src", "-I."]


def run(target, *command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    heading = f"FAILED: {target}\n{shlex.join(map(str, command))}\n" if done.returncode else ""
    print(heading + done.stdout, end="", flush=True)
    if done.returncode:
        sys.exit("ninja: build stopped: subcommand failed.")


def compile_source(source):
    target = Path("build", f"{source}.o")
    stamp, depfile = target.with_suffix(".inputs"), target.with_suffix(".d")
    if target.is_file() and stamp.is_file() and is_current(stamp, shlex.split(stamp.read_text())):
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)  # An interrupted compile must not look finished.
    print(f"Building CXX object {target}\n", end="", flush=True)
    run(target, *LAUNCHER, *COMPILER, *FLAGS, "-MMD", "-MF", depfile, "-c", source, "-o", target)
    stamp.write_text(depfile.read_text().partition(": ")[2].replace("\\\n", " "))
    return target


def write_version():
    # In a container, the checkout often belongs to another user.
    command = ["git", "-c", f"safe.directory={Path.cwd()}", "rev-parse", "HEAD"]
    commit = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    version = f"{Path('version.txt').read_text().strip()}+git{commit[:7]}"
    Path("torch/version.py").write_text(
        f"__version__ = {version!r}\ngit_version = {commit!r}\ncuda = None\nhip = None\n"
    )


def main():
    for stale in (LIBRARY, *Path("dist").glob("*.whl")):
        stale.unlink(missing_ok=True)
    sources = [*configure(), *generate()]
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        objects = list(pool.map(compile_source, sources))
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    print(f"Linking CXX shared library {LIBRARY}", flush=True)
    run(LIBRARY, *COMPILER, "-shared", *objects, "-o", LIBRARY)
    write_version()
    Path("torch/lib").mkdir(exist_ok=True)
    installed = [shutil.copy(path, Path("torch/lib").absolute()) for path in (LIBRARY, FUNCTIONS)]
    Path("build/install_manifest.txt").write_text("\n".join(installed))


if __name__ == "__main__":
    main()
