"""The platform cpu-wheel, with its own Dockerfile, on the wheel of PyTorch 2.6.0 that PyPI publishes."""

import re
import subprocess
import sys

import yaml

from acceptance.real_pytorch import CACHE
from lab import ROOT, TORCHREPRO, serve_folder

PYTHON = "3.11"  # Not the toolchain's default, so it has to take the wheel's.


def local_index():
    """The host downloads, because a container lacks its certificates and mirrors. It takes 3 GB, once."""
    folder = CACHE / f"wheels-{PYTHON}"
    platforms = [
        f"--platform={name}_x86_64" for name in ("manylinux1", "manylinux2014", "manylinux_2_27", "manylinux_2_28")
    ]
    download = [
        "download",
        "--quiet",
        "--only-binary=:all:",
        f"--python-version={PYTHON}",
        *platforms,
        "-d",
        folder / "all",
    ]
    if not (folder / "index").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", *download, "torch==2.6.0", "-r", ROOT / "docker/wheel/requirements.txt"],
            check=True,
        )
    for wheel in (folder / "all").iterdir():
        link = folder / "index" / re.sub(r"[_.]+", "-", wheel.name.partition("-")[0]).lower() / wheel.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.hardlink_to(wheel)
    return folder / "index"


def test_a_published_wheel_runs_the_tests_of_its_commit(run, pytorch, tmp_path):
    index = local_index()
    (wheel,) = (index / "torch").iterdir()
    # Our repository of these sources has no history, so it lacks the wheel's own commit. The release's tag names it.
    upstream = tmp_path / "upstream"
    subprocess.run(["git", "clone", "--quiet", "--bare", pytorch.upstream, upstream], check=True)
    subprocess.run(["git", "-C", upstream, "tag", "--force", "v2.6.0", pytorch.sha], check=True)
    with serve_folder(index) as url:
        settings = {"extends": "cpu-wheel", "wheel": {"index": url}, "toolchain": {"args": {"PIP_INDEX_URL": url}}}
        (tmp_path / "config/platforms").mkdir(parents=True)
        (tmp_path / "config/platforms/cpu-wheel.yml").write_text(yaml.safe_dump(settings))
        options = ("--platform=cpu-wheel", "--config-dir=config", "--upstream", upstream, "--sha", "2.6.0")
        record = run(
            *TORCHREPRO, "test", "--category=cpu", *options, "--build", "--wheel", wheel, "-i", "test_dlpack", code=0
        )
    subprocess.run(["podman", "rmi", record["image"]["id"], record["image"]["toolchain"]])
    assert (record["counts"]["passed"], record["counts"]["skipped"], record["sha_asserted"]) == (92, 26, True)
