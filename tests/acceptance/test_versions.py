"""A script on real releases from PyPI, a real wheel and a real conda environment, with no git repository."""

import re
import shutil
import subprocess
import sys
from math import log2
from pathlib import Path

import pytest

from acceptance.real_pytorch import CACHE
from lab import ROOT, TORCHREPRO, lacking
from published_index import tree_of

ERROR = "TypeError: ReduceLROnPlateau.__init__() got an unexpected keyword argument 'verbose'"


@pytest.fixture
def call(run, tmp_path):
    """The script is that of the manual. PyTorch's own servers are left out, so PyPI has to do."""
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/getting-started.md").read_text(), re.DOTALL)
    (tmp_path / "repro.py").write_text(script)
    (tmp_path / "config").mkdir()
    (tmp_path / "config/published.yml").write_text("{releases: none, nights: none}\n")
    where = ("--config-dir=config", "--upstream=no-repository")
    yield lambda *arguments, code=0: run(*TORCHREPRO, *arguments, *where, code=code)
    shutil.rmtree(tmp_path / "home", ignore_errors=True)  # It has tens of gigabytes.


def test_one_command_finds_the_release_that_dropped_an_argument(call):
    (found,) = call("bisect", "--good", "2.4.0", "--bad", "2.9.1", "--script", "repro.py")["results"]
    assert (found["good_release"], found["bad_release"], found["untested"]) == ("2.6.0", "2.7.0", [])
    assert found["message"].endswith(ERROR)
    assert len(found["versions"]) <= log2(10) + 3
    assert found["comparison"].endswith("/compare/v2.6.0...v2.7.0")
    assert not [note for note in found["notes"] if "not ruled out" in note]

    # 2.7.0 asks for a later sympy than 2.6.0 allows.
    of_sympy = "python -c 'import sympy; assert sympy.__version__ == \"1.13.1\"'"
    (found,) = call("bisect", "--good", "2.6.0", "--bad", "2.7.0", "--command", of_sympy)["results"]
    assert (found["verdict"], found["bad_release"]) == ("environment", None)

    uses_both = "python -c 'import torch, torchvision; torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)'"
    record = call("run", "--command", uses_both, "--torch", "2.6.0", "--pip", "torchvision")
    assert "torchvision==0.21.0" in record["image"]["torch"]["pins"]


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_a_wheel_file(call, engine):
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "-d",
        CACHE / "cpu",
        "torch==2.13.0+cpu",
    ]
    if subprocess.run(download).returncode:
        lacking("pip finds no torch 2.13.0+cpu. Point PIP_FIND_LINKS at a folder that has its wheel.")
    (wheel,) = (CACHE / "cpu").glob("torch-2.13.0+cpu-*")
    record = call("run", "repro.py", "--torch", wheel, "--engine", engine, code=1)
    assert (record["image"]["torch"]["version"], record["failures"][0]["message"]) == ("2.13.0+cpu", ERROR)
    again = call("repro", code=1)
    assert (again["results"][0]["verdict"], again["differences"]) == ("reproduced", [])
    compiles = "python -c 'import torch; assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(2)).sum() == 2'"
    call("run", "--command", compiles, "--torch", wheel, "--engine", engine)


def test_a_conda_environment_is_unchanged_afterwards(call, monkeypatch):
    env = Path(CACHE, "conda-2.14.1")
    if not env.exists():
        create = ["micromamba", "create", "-qy", "--prefix", env, "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "pytorch=2.14.1=cpu*"], check=True)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    before = tree_of(env)
    record = call("run", "repro.py", "--torch", env, code=1)
    assert (record["image"]["torch"]["version"], record["failures"][0]["message"]) == ("2.14.1", ERROR)
    record = call("run", "--command", "python -c 'import einops, torch'", "--torch", env, "--pip", "einops")
    assert [pin.partition("=")[0] for pin in record["image"]["torch"]["pins"]] == ["einops"]
    assert tree_of(env) == before
