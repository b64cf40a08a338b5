import shutil
import subprocess
import sys
import tarfile
from datetime import timedelta
from pathlib import Path

import pytest

from lab import TORCHREPRO, Machine, lacking
from torchrepro.model.record import FORMAT, Host, ImageIdentity, Record, Tool, now
from torchrepro.model.run import Run
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import Home


class Keeper(Machine):
    """A machine on which `gc` is safe to run: it has no podman, or a store of its own."""

    @property
    def state(self):
        return Home(self.home, self.home / "cache")

    def tool(self, *arguments, **options):
        return self.call(*TORCHREPRO, *arguments, **options)

    def gc(self, *arguments):
        return {item["name"] for item in self.tool("gc", "--json", *arguments).json["removed"]}

    def add_run(self, days_ago, **fields):
        started = now() - timedelta(days=days_ago)
        fields = {
            "conclusion": Conclusion.SUCCESS,
            "platform": "sample",
            "category": "cpu",
            "sha": "a" * 40,
            "image": ImageIdentity(ref="example"),
            **fields,
        }
        name = f"{started:%Y%m%d-%H%M%S}-{started.microsecond:08x}"
        record = Record(format=FORMAT, id=name, group=name, started=started, tool=Tool("0"), host=Host(), **fields)
        run = Run(self.state.runs / name, record)
        run.save()
        return run

    def use(self, image):
        self.add_run(0, image=ImageIdentity(ref="example", id=image[-64:]))

    def dockerfile(self, text):
        (self.path / "context").mkdir(exist_ok=True)
        (self.path / "context" / "Dockerfile").write_text(text)
        return self.path / "context"

    def image(self, name, base, **labels):
        settings = " ".join(f"torchrepro.{key}={value}" for key, value in labels.items())
        context = self.dockerfile(f"FROM {base}\n" + (f"LABEL {settings}" if labels else f"ENV AT={now():%s%f}"))
        return self.podman("build", "--quiet", "--pull=never", *(["--tag", name] if name else []), context)

    def images(self):
        return {line[-64:] for line in self.podman("images", "--all", "--quiet", "--no-trunc").split()}

    def container_names(self):
        return set(self.podman("ps", "--all", "--external", "--format={{.Names}}").split())


@pytest.fixture
def bare(tmp_path):
    """It has git and sh, and no podman."""
    machine = Keeper(tmp_path / "bare")
    machine.env["PATH"] = str(machine.path / "bin")
    for name in ("git", "sh"):
        (machine.path / "bin" / name).symlink_to(shutil.which(name))
    return machine


@pytest.fixture
def keeper(tmp_path):
    """Its store has localhost/base, whose one program is catatonit: `/pause -P` waits for good."""
    if not (shutil.which("podman") and shutil.which("catatonit")):
        lacking("podman or catatonit is not installed")
    machine = Keeper(tmp_path / "keeper")
    machine.own_store()
    with tarfile.open(machine.path / "base.tar", "w") as archive:
        archive.add(Path(shutil.which("catatonit")).resolve(), "pause")
    machine.base = machine.podman("import", "--quiet", machine.path / "base.tar", "localhost/base")[-64:]
    yield machine
    machine.clean_up()


@pytest.fixture
def small_disk(tmp_path):
    mounted = []

    def mount(path, size):
        path.mkdir(parents=True, exist_ok=True)
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path]
        if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
            lacking("mounting a tmpfs needs root")
        mounted.append(path)
        return path

    yield mount
    for path in mounted:
        subprocess.run(["umount", "--lazy", path], check=True)
