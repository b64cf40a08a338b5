"""Run a test after chosen tests of its file, in one process, through docker/scripts/torchrepro_order.py."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchrepro.model.plan import REPORTS, Step
from torchrepro.model.testid import case_of, file_of, join_id
from torchrepro.results import pytest_events
from torchrepro.upstream import runtest
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of

_PLUGIN = "torchrepro_order.py"
SCRIPTS = {_PLUGIN: _PLUGIN}
_COLLECTED = "collected.json"


def running_after(alone: Step, test: str, earlier: Sequence[str]) -> tuple[Step, dict[str, bytes]]:
    """Turn the step that runs a test alone into one that runs `earlier` first. Returns it, and the file that it needs.

    With no earlier test, the step also lists the file's tests, for `collected_tests`.
    """
    names = [case_of(name) for name in (*earlier, test)]
    order_file = f"order-{digest_of(names)}.json"
    if alone.external:
        whole_file = pytest_events.only(alone.argv, file_of(test))
    else:
        whole_file = runtest.without_single_test(alone.argv)
    step = runtest.with_plugin(replace(alone, argv=whole_file), test, _PLUGIN, order_file)
    env = {**step.env, "TORCHREPRO_ORDER": runtest.beside(step, test, order_file)}
    if not (earlier or step.external):
        env["TORCHREPRO_COLLECTED"] = f"{REPORTS}/{_COLLECTED}"
    return replace(step, name=f"{test} after {len(earlier):,}", env=env), {order_file: msgspec.json.encode(names)}


def collected_tests(reports: Path, test: str) -> list[str]:
    """Read the ids of all tests in the file of `test`, in order. Empty if the step did not list them."""
    return [join_id(file_of(test), name) for name in read_json(reports / _COLLECTED, list[str]) or ()]
