"""A night's stored answers, made without searching, for the runs of records.py."""

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import JobAnswers, NightAnswer
from torchrepro.model.record import now
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.state import write_atomically

CULPRIT = CommitInfo("c" * 40, "Ann", "Fuse the add (#1234)", "https://github.com/pytorch/pytorch/pull/1234")
SUSPECT = CommitInfo("d" * 40, "Bob", "Skip a copy (#77)", "https://github.com/pytorch/pytorch/pull/77")


def answers_file(machine, run):
    return machine.home / "answers" / f"{run.record.id}.json"


def write_answers(machine, run, verdicts, is_checked=True):
    """`verdicts` maps a case of test_x.py to its verdict and its commits. Earlier releases had no `is_checked`."""
    messages = {case.id: case.message for case in run.listed("failed")}
    answers = [
        NightAnswer(
            finding=Finding(
                test=f"test/test_x.py::T::{name}",
                verdict=verdict,
                commits=[commit.sha for commit in commits],
                details=commits,
                bad=run.record.sha,
                message=messages.get(f"test/test_x.py::T::{name}", ""),
                command=f"python test/test_x.py T.{name}",
                unfinished=verdict in ("suspect", "range"),
            ),
            since=run.record.id,
            found_in=run.record.id,
            checked_in=run.record.id if is_checked else None,
        )
        for name, (verdict, *commits) in verdicts.items()
    ]
    stored = JobAnswers(run=run.record.id, updated=now(), answers=answers)
    write_atomically(answers_file(machine, run), msgspec.json.encode(stored))
