"""What a warm `test` adds to the podman lines that it runs."""

from collections.abc import Iterator
from functools import partial

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement


def measure(bench: Bench) -> Iterator[Measurement]:
    test = (*TORCHREPRO, "test", "--category", "cpu", *bench.sample)
    lines = bench.output(*test, "--dry-run")
    if "podman run" not in lines:
        raise BrokenBenchmark(f"The dry run printed no podman line:\n{lines}")
    bench.cost(*test)
    ours, bare = bench.compare(partial(bench.cost, *test), partial(bench.cost, "sh", "-ec", lines), rounds=5)
    basis = ours.against(bare, f"its {lines.count('podman run')} podman lines")
    yield Measurement("A warm test adds", ours.seconds - bare.seconds, 1, "s", basis)
