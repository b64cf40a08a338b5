"""Read a failed build's error, and follow it back through the builds before it.

Wherever failures are listed, a failed build stands as one whose id is `build`.
"""

from dataclasses import dataclass
from typing import Self

from torchrepro.model.listing import Rank
from torchrepro.model.record import Record
from torchrepro.model.run import Run
from torchrepro.results.build_failure import BuildFailure, Stage, gist
from torchrepro.results.logscan import Log
from torchrepro.store.baselines import earlier_builds
from torchrepro.store.runs import RunStore
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.context import Context

_MAX_OPENED = 40  # Each may cost a pull.


def is_broken_build(record: Record) -> bool:
    """Tell whether the record is of a build that failed by the commit's doing, and not by the host's."""
    return record.is_build and record.conclusion == Conclusion.FAILURE


def failed_step(run: Run) -> int | None:
    """Return the index of the step that failed, in a broken build."""
    return next((index for index, step in enumerate(run.record.steps) if step.outcome == "failed"), None)


def failure_of(run: Run) -> BuildFailure:
    index = failed_step(run)
    if index is None:
        return BuildFailure.read(run.record.reason, None)
    step = run.record.steps[index]
    stage: Stage = "import" if step.kind == "verify" else "build"
    if not run.has_log(index):
        return BuildFailure.read(step.message, None, stage)
    with run.log(index).open("rb") as file:
        return BuildFailure.read(step.message, Log(file), stage)


def toolchain_of(run: Run) -> str | None:
    """Return the id of a build's toolchain. One that failed has no image to say so, but its compile ran in it."""
    return run.record.image.toolchain or next((s.image for s in run.record.steps if s.kind == "compile"), None)


@dataclass(frozen=True)
class BuildStreak:
    """The builds in a row that have failed with one error, and the last that succeeded."""

    first: Run
    last_good: Run | None

    @classmethod
    def of(cls, context: Context, run: Run) -> Self:
        error, first, is_unbroken = gist(failure_of(run).error), run, True
        for listing in earlier_builds(context, run)[:_MAX_OPENED]:
            if listing.rank == Rank.NO_IMAGE and (listing.sha == run.record.sha or not is_unbroken):
                continue  # Building a commit twice leaves its failure new.
            try:
                earlier = RunStore(context).open(listing)
            except UsageError as unreadable:
                context.progress.warn(f"Skipping an earlier build. {unreadable.cause}")
                continue
            if listing.rank != Rank.NO_IMAGE:
                return cls(first, earlier)
            if is_broken_build(earlier.record):
                is_unbroken = gist(failure_of(earlier).error) == error
                first = earlier if is_unbroken else first
        return cls(first, None)
