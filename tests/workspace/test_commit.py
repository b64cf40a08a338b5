"""Which commit --sha means."""

from direct import context_of
from records import write_run
from torchrepro.workspace.commit import requested_commit


def test_a_prefix_resolves_from_local_records_without_git(machine, sample):
    write_run(machine.home / "runs", {"a": "passed"}, sample.nights[-1])
    machine.upstream = None
    machine.program("git", "exit 127")
    with context_of(machine, sha=sample.nights[-1][:5]) as context:
        assert requested_commit(context) == sample.nights[-1]
