import sys

import pytest

from lab import ROOT

SLOW, QUICK = "test_the_commands_work_as_printed", "test_each_block_says_what_it_holds"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], [QUICK]),
        (["--all"], [SLOW, QUICK]),
        (["-m", "slow"], [SLOW]),
        (["-k", SLOW], [SLOW]),
        (["tests/docs/test_commands.py"], [SLOW, QUICK]),
    ],
)
def test_a_test_that_needs_podman_runs_only_when_asked_for(machine, arguments, expected):
    collect = (sys.executable, "-m", "pytest", "--collect-only", "-q", "-o", "testpaths=tests/docs/test_commands.py")
    listing = machine.call(*collect, *arguments, cwd=ROOT).stdout
    assert [name for name in (SLOW, QUICK) if name in listing] == expected
