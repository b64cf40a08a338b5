"""The suites that we ship, and requests that are refused before anything runs."""

import pytest

from lab import TORCHREPRO
from torchrepro.config.loader import load_config


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("cpu-wheel iree-torch-ops cpu", ["--timeout=30", ":/torchrepro/config/iree/cpu.json:ro", "--report-log="]),
        ("cpu-wheel iree-torch-models cpu", ["--timeout=1200", "-m=cpu", ":/torchrepro/cache:rw"]),
        ("rocm-wheel iree-torch-ops gfx942", ["/dev/kfd", ":/torchrepro/config/iree/gfx942.json:ro"]),
        ("rocm-wheel rccl mgpu", ["--ulimit=memlock=-1:-1", "--ipc=host", "NCCL_DEBUG=INFO", "librccl=", "reduce_ops"]),
    ],
)
def test_the_examples_plan(machine, options, words):
    platform, suite, category = options.split()
    flags = ["--platform", platform, "--suite", suite, "--category", category, "--tier", "smoke"]
    lines = machine.call(*TORCHREPRO, "test", *flags, "--image", "localhost/any", "--dry-run").stdout
    assert [word for word in words if word not in lines] == []


def test_another_suite_brings_its_groups_and_has_no_name_on_the_hud():
    platform = load_config("rocm", suite_name="rccl").platform
    assert (platform.gpu.groups, platform.hud) == (("video", "110", "992", "993"), None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--category cpu --suite rcl", "rccl"),
        ("--category cpu --packages .", "--packages does not apply"),
        ("--category cpu --suite iree-torch-ops --libraries .", "--libraries does not apply"),
        ("--category cpu --suite iree-torch-ops --packages nowhere", "is not a folder"),
        ("--category mgpu --suite rccl --libraries . --engine host", "Use podman or Docker"),
        ("--category cpu --suite iree-torch-ops -i test_nn --dry-run", "Use -k"),
        ("--category mgpu --suite rccl --build", "Pass --libraries DIR"),
    ],
)
def test_a_wrong_request_is_explained(machine, sample, arguments, message):
    assert message in machine.run("test", "--sha", sample.nights[-2], *arguments.split(), code=2).stderr
