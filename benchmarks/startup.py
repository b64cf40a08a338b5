"""How long the script and a nox session take to answer."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks._harness import ROOT, TORCHREPRO, Bench, Measurement

EMPTY_NOXFILE = """
import nox

@nox.session(venv_backend="none")
def empty(session): ...
"""


def measure(bench: Bench) -> Iterator[Measurement]:
    ours, bare = bench.compare(
        partial(bench.cost, *TORCHREPRO, "--help"), partial(bench.cost, sys.executable, "-c", ""), rounds=15
    )
    yield Measurement("--help takes", ours.seconds, 0.3, "s", ours.against(bare, "bare Python"))

    noxfile = bench.scratch / "noxfile.py"
    noxfile.write_text(EMPTY_NOXFILE)
    # The upstream is no repository, so a dry run that came to need git would fail here.
    options = ("--dry-run", "--sha", "a" * 40, "--registry", "none", "--upstream", bench.scratch)
    ours, bare = bench.compare(
        partial(bench.cost, ROOT / "scripts/nox", "-s", "tests-sgpu", "--", *options),
        partial(bench.cost, sys.executable, "-m", "nox", "--noxfile", noxfile),
        rounds=9,
    )
    added = ours.seconds - bare.seconds
    yield Measurement("tests-sgpu --dry-run adds", added, 0.5, "s", ours.against(bare, "an empty noxfile"))
