"""Runs in the toolchain image: do the least part of a commit's build that can show one error.

    configure   the build command, stopped as soon as CMake has written its files
    target      one of ninja's targets. For an object, only what it needs: its command goes to target.json
    object      that command, with no compiler cache. It writes nothing into the tree, so several can run at once
    build       all that ninja builds, or else the incremental build
    wheel       the build command to its end. The wheel is unpacked into installed/
    python      copy some of the commit's Python over that

None of them marks the tree as built, so the next whole build catches up with whatever they leave.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtree import BUILD, BuildTree, remove
from compile import NO_CACHE, build_environment, hand_over_wheel, run

OBJECTS = (".o", ".obj", ".gch", ".pch")
READY = "target.json"
_COLOURS = re.compile(rb"\x1b\[[0-9;]*[mK]")  # PyTorch asks for them always, and leaves it to ninja to take them out.
_LAUNCHER = re.compile(r"\A(\S*/)?s?ccache +")


@dataclass
class Build:
    """The parts of a build in a tree that holds the commit."""

    tree: BuildTree
    options: argparse.Namespace
    env: dict[str, str]

    @property
    def folder(self) -> Path:
        return self.tree.path / BUILD

    @property
    def is_configured(self) -> bool:
        """Whether CMake has run. One that failed leaves its cache too, but nothing for ninja."""
        cache = self.folder / "CMakeCache.txt"
        return cache.is_file() and (self.has_ninja or b"CMAKE_GENERATOR:INTERNAL=Ninja" not in cache.read_bytes())

    @property
    def has_ninja(self) -> bool:
        return (self.folder / "build.ninja").is_file()

    def configure(self) -> bool:
        """Run the build command as far as CMake. Return whether it went on to its end, as one with no CMake does."""
        remove(self.folder / "CMakeCache.txt")
        self.tree.clear_packaging()
        if sys.platform == "win32":  # It has no process groups to stop.
            run(self.options.command, self.tree, self.env)
            return True
        written = f"Build files have been written to: {self.folder}".encode()
        with self.tree.keeping_times():
            process = subprocess.Popen(
                self.options.command,
                cwd=self.tree.path,
                env=self.env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            for line in process.stdout or ():
                os.write(1, line)
                if line.rstrip().endswith(written):
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)
                    process.wait()
                    return False
            if process.wait():
                sys.exit(137 if process.returncode in (-9, 137) else 1)
        return True

    def ninja(self, *arguments: str, env: dict[str, str] | None = None) -> None:
        jobs = ["-j", self.env["MAX_JOBS"]] if "MAX_JOBS" in self.env else []
        run(["ninja", "-C", BUILD, *jobs, *arguments], self.tree, env or self.env)

    def ask_ninja(self, *arguments: str) -> str:
        """Run one of ninja's tools. It gives nothing for a target that this commit lacks."""
        done = subprocess.run(["ninja", "-t", *arguments], cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode and "unknown target" not in done.stderr:
            sys.exit(done.stderr)
        return done.stdout

    def build(self, target: str) -> None:
        """Build one target, or with none all of them."""
        cached = self.env
        if not self.has_ninja:  # Such a build can only be run whole, so the target is made to look out of date.
            self.forget(self.tree.path / target)
            self.env = cached | NO_CACHE
        was_configured = self.is_configured
        has_ended = not was_configured and self.configure()
        if not self.has_ninja:
            if not has_ended:
                run(self.options.incremental or self.options.command, self.tree, self.env)
            return
        self.env = cached
        if was_configured and self.options.hipify:
            run([sys.executable, self.options.hipify], self.tree, self.env)
        if b"build build.ninja" in (self.folder / "build.ninja").read_bytes():
            self.ninja("build.ninja")  # Its tools would read an outdated one.
        if not self.tree.state.configured:
            self.tree.remove_dead_outputs()
        if target:
            self.build_target(target)
        else:
            self.ninja()

    def build_target(self, target: str) -> None:
        edge = re.search(r"^  input: .*\n((?:    .*\n)*)", self.ask_ninja("query", target), re.MULTILINE)
        if edge is None:
            self.report(is_absent=True)
            return
        env = self.env
        if target.endswith(OBJECTS):
            if inputs := [line.strip().lstrip("| ") for line in edge[1].splitlines()]:
                self.ninja(*inputs)
            command = self.ask_ninja("commands", "-s", target).strip()
            if f" -o {target} " in f"{command} " and sys.platform != "win32":
                self.report(command=_LAUNCHER.sub("", command))
                return
            env = env | NO_CACHE
        self.forget(self.folder / target)
        self.ninja(target, env=env)
        self.report()

    def forget(self, output: Path) -> None:
        """Remove an output, so that its command has to run. Its name comes from a log, which may say anything."""
        if output.is_file() and output.resolve().is_relative_to(self.tree.path):
            output.unlink()

    def report(self, command: str = "", is_absent: bool = False) -> None:
        (self.options.out / READY).write_text(json.dumps({"command": command, "is_absent": is_absent}))

    def wheel(self) -> None:
        out = self.options.out
        for old in (out / "installed", *out.glob("*.whl")):
            remove(old)
        self.tree.clear_packaging()
        run(self.options.command, self.tree, self.env)
        hand_over_wheel(self.tree.path, out)
        with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
            for entry in wheel.infolist():
                Path(wheel.extract(entry, out / "installed")).chmod(0o755)  # zipfile keeps no modes.


def compile_object(tree: Path, target: str, out: Path, inputs_file: str) -> None:
    """Run the object's own command with its outputs elsewhere, and list the files of the tree that it read."""
    command = json.loads((out / READY).read_bytes())["command"]
    with tempfile.TemporaryDirectory() as folder:
        moved = command.replace(target, shlex.quote(str(Path(folder, Path(target).name))))
        done = subprocess.run(
            ["sh", "-c", moved],
            cwd=tree / BUILD,
            env=os.environ | NO_CACHE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        words = {word for depfile in Path(folder).glob("*.d") for word in depfile.read_text(errors="replace").split()}
    paths = (os.path.normpath(f"{tree}/{BUILD}/{word}" if word[0] != "/" else word) for word in words)
    inputs = [path.removeprefix(f"{tree}/") for path in paths if path.startswith(f"{tree}/")]
    (out / inputs_file).write_text(json.dumps(inputs))
    print(f"[1/1] Building {target}", flush=True)
    if done.returncode:  # In ninja's words, which is how the error is found in the log.
        print(f"FAILED: {target}\n{command}", flush=True)
    sys.stdout.buffer.write(_COLOURS.sub(b"", done.stdout))
    sys.exit(137 if done.returncode in (-9, 137) else min(abs(done.returncode), 1))


def copy_python(source: Path, installed: Path, names: list[str]) -> None:
    for name in names:
        remove(installed / name)
        if (source / name).is_file():
            (installed / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, installed / name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=("configure", "target", "object", "build", "wheel", "python"))
    for name in ("--source", "--tree", "--cache", "--out", "--state"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--key", default="", help="names the toolchain and flags that the kept objects came from")
    parser.add_argument("--target", default="")
    parser.add_argument("--inputs", help="the file in --out for the list of what an object was compiled from")
    parser.add_argument("--hipify", help="the script that edits the sources, which only the build command would run")
    parser.add_argument("--file", action="append", default=[], help="a Python file to copy")
    parser.add_argument("--incremental", action="append", help="a word of the command that builds with no wheel")
    parser.add_argument("--command", action="append", help="a word of the build command")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    if options.stage == "object":
        compile_object(options.tree, options.target, options.out, options.inputs)
    if options.stage == "python":
        copy_python(options.source, options.out / "installed", options.file)
        return
    tree = BuildTree(options.source, options.tree, options.state, options.key)
    tree.state.configured &= options.stage != "configure"
    tree.update()
    build = Build(tree, options, build_environment(options.cache, tree.header_list())[0])
    if options.stage == "configure":
        build.configure()
    elif options.stage == "wheel":
        build.wheel()
    else:
        build.build(options.target)


if __name__ == "__main__":
    main()
