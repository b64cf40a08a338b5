"""Memory and time when a test prints a huge log, or yields a huge number of cases."""

import json
import shutil
from collections.abc import Iterator
from functools import partial

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Cost, Measurement

LOADS = {
    "1 GB log": ("log", 10**9),
    "500,000 passing cases": ("passed", 500_000),
    "500,000 failing cases": ("failed", 500_000),
}


def flood(bench: Bench, kind: str, size: int) -> Cost:
    test = ("test", "--category", "cpu", "-i", "test_flood", "-k", f"{kind}:{size}", *bench.sample)
    cost = bench.cost(*TORCHREPRO, *test, code=int(kind == "failed"))
    record = max(bench.home.rglob("run.json"), key=lambda path: path.stat().st_mtime)
    if kind == "log":
        kept = max(path.stat().st_size for path in record.parent.rglob("*.log"))
    else:
        kept = json.loads(record.read_text())["counts"][kind]
    shutil.rmtree(record.parent)
    if kept < size:
        raise BrokenBenchmark(f"The record of `{kind} {size}` holds only {kept}.")
    return cost


def measure(bench: Bench) -> Iterator[Measurement]:
    for name, (kind, size) in LOADS.items():
        least, tenth, full = bench.compare(*(partial(flood, bench, kind, n) for n in (1, size // 10, size)), rounds=3)
        basis = f"{tenth.megabytes:.0f} MB at a tenth, {least.megabytes:.0f} MB at size 1"
        yield Measurement(f"{name}: peak memory", full.megabytes, 300, "MB", basis)
        # Linear is 10 and quadratic 100. The fixed cost is taken out, as it would flatter the ratio.
        growth = (full.seconds - least.seconds) / max(tenth.seconds - least.seconds, 0.001)
        basis = f"{full.seconds:.2f} s, {tenth.seconds:.2f} s at a tenth, {least.seconds:.2f} s at size 1"
        yield Measurement(f"{name}: time against a tenth", growth, 20, "x", basis)
