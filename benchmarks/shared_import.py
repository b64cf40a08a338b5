"""What it costs to bisect ten tests of one file with one culprit, against one test, on real PyTorch."""

import json
import sys
import time
from collections.abc import Iterator, Sequence

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Cost, Measurement
from tests.acceptance import real_pytorch
from tests.acceptance.history import make_history

COMMITS, CULPRIT = 40, 24
FAULT = ("torch/utils/dlpack.py", "return _from_dlpack(dlpack)", "return _from_dlpack(dlpack).clone().zero_()")
DTYPES = ("bfloat16", "complex64", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")
TESTS = [f"test/test_dlpack.py::TestTorchDlPackCPU::test_from_dlpack_cpu_{dtype}" for dtype in DTYPES]


def measure(bench: Bench) -> Iterator[Measurement]:
    if not bench.options.real_pytorch:
        print("Skipping shared_import: it needs --real-pytorch.", file=sys.stderr)
        return
    history = make_history(real_pytorch.prepare(), bench.scratch / "history", COMMITS, {CULPRIT: FAULT})
    bisect = (*TORCHREPRO, "bisect", *history.options(), "--registry=none", "--no-confirm", "--json")
    runs = {}

    def search(tests: Sequence[str]) -> Cost:
        started = time.perf_counter()
        found = json.loads(bench.output(*bisect, "--fresh", "--test", *tests))
        seconds, runs[len(tests)] = time.perf_counter() - started, found["probes"]
        if [result["commits"] for result in found["results"]] != [[history.shas[CULPRIT]]] * len(tests):
            raise BrokenBenchmark(f"We planted {history.shas[CULPRIT]}, and got:\n{found['markdown']}")
        return Cost(seconds, 0)

    one, ten = bench.compare(lambda: search(TESTS[:1]), lambda: search(TESTS), rounds=3)
    basis = f"{ten.seconds:.0f} s with {runs[10]} runs, against {one.seconds:.0f} s with {runs[1]}"
    yield Measurement("Ten tests of one file, over one", ten.seconds / one.seconds, 2.0, "x", basis)
