"""A red night of real PyTorch that podman pushed, replayed from its commit alone where there is no podman."""

import subprocess
from types import SimpleNamespace

import pytest
import yaml

from acceptance.real_pytorch import with_fault
from engine_fixtures import path_without_engines
from lab import Machine, failed_ids
from torchrepro.engine.base import PLATFORM_LABEL
from torchrepro.engine.stamp import STAMP, new_stamp


@pytest.fixture(scope="module")
def pushed(pytorch, registry_server, tmp_path_factory):
    """It takes the place of the sample's night for `new_box`."""
    folder = tmp_path_factory.mktemp("pushed")
    shares = "return _from_dlpack(dlpack)"
    broken = with_fault(pytorch.image, "utils/dlpack.py", shares, f"{shares}.clone()")
    # This image was not made by `build`, which would have stamped it.
    recipe = f"FROM {broken}\nENV {STAMP}={new_stamp({PLATFORM_LABEL: 'cpu'})}\n"
    image = subprocess.check_output(["podman", "build", "--quiet", "--file=-", folder], input=recipe, text=True).strip()
    settings = {
        "registry": f"{registry_server.address}/real/torch",
        "upstream": str(folder / "upstream"),  # It is empty: a replay needs none.
        "categories": {"cpu": {"critical": ["test_dlpack"]}},
    }
    machine = on_real_pytorch(Machine(folder / "machine", None, registry_server.env), settings)
    record = run_night(machine, pytorch.sha, "--image", image, "--upstream", pytorch.upstream, "--push")
    assert record["failures"]
    (folder / "upstream").mkdir()
    yield SimpleNamespace(
        upstream=folder / "upstream",
        record=record,
        settings=settings,
        env=registry_server.env,
        programs=path_without_engines(folder / "programs"),
        apptainer_store=folder / "apptainer",
    )
    subprocess.run(["podman", "rmi", "--no-prune", image], check=True)


def on_real_pytorch(machine, settings):
    (machine.config / "platforms/cpu.yml").write_text(yaml.safe_dump({"extends": "cpu", **settings}))
    return machine


def run_night(machine, sha, *more):
    words = ("test", "--platform=cpu", "--config-dir", machine.config, "--category=cpu", "--sha", sha, "--json", *more)
    return machine.call(*machine.launcher, *words, code=1).json


@pytest.mark.parametrize("engine", ["docker", "apptainer", "pod"])
def test_the_same_tests_fail(new_box, pushed, engine):
    night = pushed.record
    box = on_real_pytorch(new_box(engine, as_user=True), pushed.settings)
    record = run_night(box, night["sha"])
    assert (record["replay_of"], record["host"]["engine"]) == (night["id"], engine.replace("pod", "host"))
    assert (sorted(failed_ids(record)), record["counts"]) == (sorted(failed_ids(night)), night["counts"])
    again = box.call(*box.launcher, "repro", record["id"], "--json", code=1)
    assert again.json["results"][0]["verdict"] == "reproduced"
    assert "own changes" not in again.output  # A pod's steps have left its files as they were.
