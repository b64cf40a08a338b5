"""What --slurm adds to a warm `test` on an idle cluster, and how often a night of many jobs asks the controller."""

import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module

from benchmarks._harness import ROOT, TORCHREPRO, Bench, BrokenBenchmark, Measurement


def measure(bench: Bench) -> Iterator[Measurement]:
    sys.path.append(str(ROOT / "tests/support"))  # Its modules import each other by their bare names.
    lab, calls = import_module("lab"), bench.scratch / "slurm-calls"
    with lab.serve_registry(bench.scratch) as registry, import_module("slurm_cluster").serve_slurm() as cluster:
        env = {**registry.env, "CALLS_TO_SLURM": calls, "PATH": f"{cluster.bin}:{bench.env['PATH']}"}
        start = ("env", *(f"{name}={value}" for name, value in env.items()), *TORCHREPRO)
        where = (*bench.sample, f"--registry={registry.address}/benchmark/torch")
        bench.cost(*start, "build", *where, "--push")
        test = partial(bench.cost, *start, "test", "--category", "cpu", "--fresh", *where)
        queued = partial(test, "--slurm", "--sbatch=--nodelist=n1")
        queued()
        plain, slurm = bench.compare(test, queued, rounds=7)
        calls.unlink()
        night = bench.cost(*start, "nightly", *where, "--slurm", "--categories=cpu", "--shards=3")
    lines = calls.read_text().splitlines()
    jobs = sum(line.startswith("sbatch") for line in lines)
    if jobs < 2:
        raise BrokenBenchmark(f"The night made {jobs} calls of sbatch, which is too few to tell.")
    asked = [len(line.rpartition("--jobs=")[2].split(",")) for line in lines if line.startswith("squeue")]
    yield Measurement("--slurm adds", slurm.seconds - plain.seconds, 10, "s", slurm.against(plain, "without it"))
    basis = f"{len(asked)} calls in {night.seconds:.0f} s"
    yield Measurement(f"Calls of squeue to poll {jobs} jobs", jobs / min(asked), 1, "", basis)
