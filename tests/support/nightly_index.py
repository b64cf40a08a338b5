"""A package index of the sample's nightly wheels, named and stamped as PyTorch's are. Serve it with `serve_folder`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from lab import Upstream

_NIGHTLY = re.compile(r"(\w{40}) (\S+) nightly release \((\w{40})\)")


def cut_nightly(upstream, day):
    """Of main. It has that tree, and its only parent is the night before."""
    source = upstream.git("rev-parse", "main")
    parent = ["-p", "nightly"] if upstream.git("branch", "--list", "nightly") else []
    commit = upstream.git("commit-tree", f"{source}^{{tree}}", *parent, "-m", f"{day} nightly release ({source})")
    upstream.git("update-ref", "refs/heads/nightly", commit)
    return source


def edit_wheel(wheel, suffix, more):
    """Add text to the file whose name ends so."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content + more.encode() * name.endswith(suffix))


def rewritten(wheel, folder, version, commit):
    """The wheel as PyTorch's nightly job would publish it."""
    old = wheel.name.split("-")[1]
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(folder / wheel.name.replace(old, version), "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            if name == "torch/version.py":
                content = f"__version__ = {version!r}\ngit_version = {commit!r}\ncuda = hip = None\n".encode()
            copy.writestr(
                name.replace(old, version),
                content.replace(old.encode(), version.encode()) if "dist-info" in name else content,
            )
    return Path(copy.filename)


@dataclass
class NightlyIndex:
    folder: Path

    def publish_nights(self, upstream, missing=()):
        """A wheel for each night whose date is not in `missing`, by date. Only native changes take a compile."""
        log = upstream.git("log", "--reverse", "--format=%H %s", "nightly")
        wheels, compiled = {}, None
        with tempfile.TemporaryDirectory() as scratch:
            upstream.git("clone", "--quiet", "--shared", "--branch=nightly", upstream.path, scratch)
            tree = Upstream(Path(scratch))
            for commit, day, _ in _NIGHTLY.findall(log):
                if day in missing:
                    continue
                tree.git("checkout", "--quiet", "--force", commit)
                if not compiled or tree.git("diff", "--name-only", compiled, commit, "--", ":!torch/*.py", ":!test"):
                    (tree.path / "build/CMakeCache.txt").unlink(missing_ok=True)  # It lists the sources.
                    _run(tree, "build_libtorch.py")
                    compiled = commit
                wheels[day] = self._pack(tree, day, commit)
        return wheels

    def _pack(self, tree, day, commit):
        version = f"{tree.read('version.txt').partition('a')[0]}.dev{day.replace('-', '')}+cpu"
        stamp = f"__version__ = {version!r}\ngit_version = {commit!r}\ncuda = None\nhip = None\n"
        (tree.path / "torch/version.py").write_text(stamp)
        shutil.rmtree(tree.path / "build/lib.sample", ignore_errors=True)
        _run(tree, "build_wheel.py")
        (wheel,) = (tree.path / "dist").iterdir()
        (self.folder / "torch").mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(wheel, self.folder / "torch"))

    def publish_module(self, name, version, source):
        """A dependency, which `edit_wheel(wheel, "METADATA", "Requires-Dist: ...")` gives to a night."""
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(self.folder / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", source)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")


def use_index(machine, url):
    """Make the sample a wheel platform, whose images have names of their own, and whose pip knows no other index."""
    machine.configure(wheel={"index": url}, image={"local": "torchrepro-sample-wheel:{sha}"})
    machine.env = {name: value for name, value in machine.env.items() if not name.startswith("PIP_")}
    machine.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0"}


def _run(tree, tool):
    subprocess.run([sys.executable, "-B", f"tools/{tool}"], cwd=tree.path, check=True, capture_output=True)
