"""A warm `test` under Docker and under Apptainer, against the same under podman."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module

from benchmarks._harness import ROOT, TORCHREPRO, Bench, Measurement


def measure(bench: Bench) -> Iterator[Measurement]:
    sys.path.append(str(ROOT / "tests/support"))  # Its modules import each other by their bare names.
    lab, engines = import_module("lab"), import_module("engine_fixtures")
    with lab.serve_registry(bench.scratch) as registry, engines.serve_docker() as docker:
        engines.lend_apptainer(docker.bin)
        env = {
            **registry.env,
            **docker.env,
            "XDG_STATE_HOME": bench.scratch,
            "PATH": f"{docker.bin}:{os.environ['PATH']}",
        }
        start = ("env", *(f"{name}={value}" for name, value in env.items()), *TORCHREPRO)
        where = (*bench.sample, f"--registry={registry.address}/benchmark/torch")
        bench.cost(*start, "build", *where, "--push")
        test = (*start, "test", "--category", "cpu", "--fresh", *where)
        runs = {name: partial(bench.cost, *test, f"--engine={name}") for name in ("podman", "docker", "apptainer")}
        for run in runs.values():
            run()
        podman, *others = bench.compare(*runs.values(), rounds=7)
    for name, cost in zip(("Docker", "Apptainer"), others, strict=True):
        yield Measurement(
            f"A warm test under {name}", cost.seconds / podman.seconds, 1.3, "x", cost.against(podman, "podman")
        )
