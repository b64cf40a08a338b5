import shutil
import sys
import zipfile
from dataclasses import dataclass, field

import pytest

from lab import Done, Machine, Upstream, lacking
from torchrepro.config.loader import SCRIPTS
from torchrepro.upstream.checkout import check_out


@dataclass
class Builder:
    """The compile step by itself, on this host. It takes a tenth of the time of `build`, which also makes an image."""

    machine: Machine
    upstream: Upstream
    command: list = field(default_factory=lambda: ["bash", ".ci/pytorch/build.sh"])

    def argv(self, sha, folder="kept", options=()):
        folders = {name: self.machine.path / folder / name for name in ("source", "tree", "out")}
        shutil.rmtree(folders["out"], ignore_errors=True)
        for path in (*folders.values(), self.machine.path / "cache"):
            path.mkdir(parents=True, exist_ok=True)
        check_out(folders["source"], str(self.upstream.path), sha)
        arguments = [f"--{name}={path}" for name, path in folders.items()]
        arguments += [f"--cache={self.machine.path / 'cache'}", f"--state={folder}.json", *options]
        return [sys.executable, SCRIPTS / "compile.py", *arguments, "--", *self.command]

    def build(self, sha, folder="kept", options=(), code=0) -> Done:
        return self.machine.call(*self.argv(sha, folder, options), code=code)

    def wheel(self, folder="kept"):
        (path,) = (self.machine.path / folder / "out").glob("*.whl")
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def clean_wheel(self, sha):
        """None if the commit does not build."""
        shutil.rmtree(self.machine.path / "clean", ignore_errors=True)
        return None if self.build(sha, "clean", ["--empty"], code=None).code else self.wheel("clean")


@pytest.fixture
def builder(new_machine, upstream):
    if not shutil.which("c++"):
        lacking("there is no C++ compiler")
    machine = new_machine(upstream.path)
    machine.program("python", f'exec {sys.executable} "$@"')
    return Builder(machine, upstream)
