"""A test file for the sample. `-k log:N` prints N bytes; `-k passed:N` or `-k failed:N` reports N cases.

It writes what pytest would without running anything, so that the time measured is mostly torchrepro's.
"""

import sys
from pathlib import Path

kind, amount = sys.argv[sys.argv.index("-k") + 1].split(":")
size = int(amount)
numbers = range(1 if kind == "log" else size)
name = "test_noncontiguous_samples_nn_functional_conv_{}_cuda_float32".format
report = Path("test-reports/python-pytest/test_flood/test_flood-0.xml")
report.parent.mkdir(parents=True, exist_ok=True)

print(f"Test results will be stored in {report}")
ids = ", ".join(f"test/test_flood.py::TestCommonCUDA::{name(number)}" for number in numbers)
print(f"Running {len(numbers)} items in this shard: {ids}")
if kind == "log":
    block = "UserWarning: an operator has no deterministic implementation".ljust(99, ".") + "\n"
    for _ in range(size // 100_000):
        sys.stdout.write(block * 1000)

with report.open("w") as xml:
    xml.write('<testsuites><testsuite name="pytest" timestamp="2025-01-01T00:00:00">')
    for number in numbers:
        xml.write(f'<testcase classname="TestCommonCUDA" name="{name(number)}" time="0.001" file="test_flood.py">')
        if kind == "failed":
            # No two alike, so that sharing one string cannot hide what they cost.
            message = f"AssertionError: Tensor-likes are not close! Mismatched elements: {number} ".ljust(200, ".")
            xml.write(f'<failure message="{message}">{"Traceback (most recent call last): ":.<300}{message}</failure>')
        xml.write("</testcase>")
        verdict = "FAILED" if kind == "failed" else "PASSED"
        sys.stdout.write(f"test_flood.py::TestCommonCUDA::{name(number)} {verdict} [0.0010s]\n")
    xml.write("</testsuite></testsuites>")
sys.exit(kind == "failed")
