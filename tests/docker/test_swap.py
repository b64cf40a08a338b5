"""Swap packages between two real environments, which pip, conda and setuptools have each installed some of."""

import json
import os
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from lab import ROOT
from small_wheels import wheel


@dataclass
class Prefix:
    path: Path

    @property
    def site(self):
        return next(self.path.glob("lib/*/site-packages"))

    def write(self, files):
        for name, text in files.items():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(text)

    def call(self, program, *arguments, **env):
        argv = [self.path / "bin" / program, *arguments]
        done = subprocess.run(argv, env=os.environ | {"PYTHONPATH": ""} | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def swap(self, *arguments, **env):
        return json.loads(self.call("python", "-B", ROOT / "docker/scripts/swap.py", *arguments, **env) or "null")

    def files(self):
        found = (path for path in self.path.rglob("*") if "__pycache__" not in path.parts)
        return {str(path.relative_to(self.path)) for path in found}


def environment(path, version):
    """Everything is at `version`, and has one file that only this version has, apart from `stays` and torch."""
    venv.create(path, symlinks=True)
    prefix, wheels = Prefix(path), path.with_name(f"{path.name}-wheels")

    def package(name):
        return {f"{name}/__init__.py": f"VERSION = {version}\n", f"{name}/only{version}.py": ""}

    tool = package("tool") | {
        "tool/cli.py": "import sys, tool\ndef main(): print(tool.VERSION, sys.prefix)\n",
        f"tool.libs/libblas-{version}.so": "",
        f"tool{version}.pth": f"import sys; sys.hook{version} = 1\n",
    }
    wheel(wheels, "Tool", version, tool, entry_points="[console_scripts]\ntool = tool.cli:main\n")
    wheel(
        wheels, "nvidia-cudnn", version, package("nvidia/cudnn") | ({"nvidia/__init__.py": ""} if version == 2 else {})
    )
    wheel(wheels, "stays", 1, {"nvidia/__init__.py": "", "nvidia/stays/lib.so": ""})
    wheel(wheels, f"only{version}", 1, package(f"only{version}"))
    wheel(wheels, "torch", version, {"torch/__init__.py": ""})
    pip = [sys.executable, "-m", "pip", "--python", path / "bin/python", "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, *wheels.iterdir()], check=True, capture_output=True)

    from_conda = package("by_conda") | {f"condas-{version}.dist-info/METADATA": f"Name: condas\nVersion: {version}\n"}
    listed = [str((prefix.site / name).relative_to(path)) for name in from_conda] + [f"lib/libconda.so.{version}"]
    prefix.write(from_conda | {f"../../libconda.so.{version}": ""})
    prefix.write({f"../../../conda-meta/py-condas-{version}-0.json": json.dumps({"files": listed})})
    egg = {f"egg-{version}.egg-info/PKG-INFO": f"Name: egg\nVersion: {version}\n"}
    prefix.write(package("yolk") | egg | {f"egg-{version}.egg-info/top_level.txt": "yolk\n"})
    prefix.write({"half_removed.dist-info/INSTALLER": "pip", "bare.egg-info": "Name: bare\nVersion: 1\n"})
    return prefix


@pytest.mark.slow
def test_a_swap_brings_all_of_the_good_version_and_leaves_nothing_of_the_bad(tmp_path):
    good, bad = environment(tmp_path / "good", 1), environment(tmp_path / "another prefix", 2)
    before, after = good.swap("describe")["packages"], bad.swap("describe")["packages"]
    assert sorted(after) == ["bare", "condas", "egg", "nvidia-cudnn", "only2", "stays", "tool", "torch"]
    assert [name for name, package in after.items() if not package["has_known_files"]] == ["bare"]
    assert (after["tool"]["name"], after["egg"]["modules"], after["condas"]["conda"]) == ("Tool", ["yolk"], "py-condas")
    assert before["stays"]["digest"] == after["stays"]["digest"] != after["tool"]["digest"]

    # Python would take the bad version's bytecode for that of a source with the same size and time.
    reads = "import sys, tool, nvidia.cudnn, by_conda, yolk; print(tool.VERSION, nvidia.cudnn.VERSION, by_conda.VERSION"
    reads += ", yolk.VERSION, *[name for name in dir(sys) if name.startswith('hook')])"
    for prefix in (good, bad):
        os.utime(prefix.site / "yolk/__init__.py", (1e9, 1e9))
    assert bad.call("python", "-c", reads, PYTHONDONTWRITEBYTECODE="") == "2 2 2 2 hook2"

    wanted = dict.fromkeys(("tool", "nvidia-cudnn", "condas", "egg", "only1"), "1")
    (exported := tmp_path / "exported").mkdir()
    good.swap("export", exported, f"--packages={json.dumps(list(wanted))}")
    assert bad.swap("lay", exported, f"--packages={json.dumps(wanted | {'only2': None})}") == []
    assert bad.call("python", "-c", reads) == "1 1 1 1 hook1"
    assert bad.call("tool") == f"1 {bad.path}"
    assert not [path for path in bad.files() ^ good.files() if "torch-" not in path and "conda-meta" not in path]

    (tmp_path / "in-front").mkdir()
    (tmp_path / "in-front/tool.py").touch()
    assert bad.swap("lay", exported, '--packages={"tool": "1"}', PYTHONPATH=str(tmp_path / "in-front")) == ["tool"]
