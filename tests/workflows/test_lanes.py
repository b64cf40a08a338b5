"""Which lanes the nightly's inputs start, and with what. The pipeline that they call only prints its inputs."""

import json
import re

import pytest
import yaml

GPU = "inductor,sgpu,mgpu"
PRINT = {
    "runs-on": "ubuntu-latest",
    "steps": [{"run": "echo \"lane=${INPUTS//$'\\n'/}\"", "env": {"INPUTS": "${{ toJSON(inputs) }}"}}],
}


@pytest.fixture
def lanes(actions):
    path = actions.checkout / ".github/workflows/_nightly.yml"
    workflow = yaml.safe_load(path.read_text().replace("\non:", "\n'on':"))
    path.write_text(yaml.safe_dump(workflow | {"jobs": {"print": PRINT}}, sort_keys=False))

    def started(is_on, **options):
        actions.variables["TORCHREPRO_CPU_LANE"] = "true" if is_on else ""
        log = actions.run("crcr-nightly.yml", **options).log
        return {given["runner"]: given for given in map(json.loads, re.findall(r"\] lane=({.*})", log))}

    return started


@pytest.mark.parametrize(
    ("is_on", "inputs", "cuda", "cpu"),
    [
        (False, {}, "all", None),
        (False, {"test_categories": "cpu"}, "cpu", None),
        (True, {}, GPU, "cpu"),
        (True, {"test_categories": "cpu"}, None, "cpu"),
        (True, {"test_categories": "sgpu"}, "sgpu", None),
        (True, {"test_categories": "build-only"}, "build-only", "build-only"),
        (True, {"run_scope": "cuda"}, GPU, None),
        (True, {"run_scope": "cuda", "test_categories": "cpu"}, "cpu", None),
        (True, {"run_scope": "cpu"}, None, "cpu"),
        (True, {"run_scope": "cpu-build-only"}, None, "build-only"),
        (True, {"run_scope": "cuda-build-only"}, "build-only", None),
    ],
    ids=str,
)
def test_the_scope_and_the_categories_choose_the_lanes(lanes, is_on, inputs, cuda, cpu):
    started = lanes(is_on, **inputs)
    assert [started.get(runner, {}).get("categories") for runner in ("linux.rhel96", "linux.rhel96-cpu")] == [cuda, cpu]


@pytest.mark.parametrize(
    ("options", "no_cache", "hud"),
    [
        ({"event": "schedule"}, True, True),
        ({}, False, True),
        ({"no_cache": "true", "forward_to_hud": "false"}, True, False),
    ],
    ids=str,
)
def test_the_schedule_compiles_from_scratch_and_tells_the_hud(lanes, options, no_cache, hud):
    assert [(given["no_cache"], given["hud"]) for given in lanes(True, **options).values()] == [(no_cache, hud)] * 2


def test_asking_for_the_cpu_lane_while_it_is_off_fails(lanes):
    assert lanes(False, run_scope="cpu", code=1) == {}


def test_asking_the_cpu_lane_for_gpu_tests_fails(lanes):
    assert lanes(True, run_scope="cpu", test_categories="sgpu", code=1) == {}
