"""What the records of the bad night and of those before it say about how steadily a test fails."""

from collections import defaultdict
from collections.abc import Collection

from torchrepro.model.run import Run
from torchrepro.results.status import Result, results_in
from torchrepro.search.posterior import Tally
from torchrepro.triage.timeline import Timeline
from torchrepro.workspace.context import Context

_TRIES_IN_A_PROCESS = 3  # run_test.py's. They share their state, so they count as one.


def _tally(result: Result) -> Tally:
    if result.status == "failed":
        return Tally(bad=max(len(result.attempts) // _TRIES_IN_A_PROCESS, 1))
    if result.status == "flaky":
        return Tally(bad=1, good=1)
    return Tally() if result.status == "skipped" else Tally(good=1)


def recorded_tallies(context: Context, run: Run, keys: Collection[str]) -> dict[str, tuple[Tally, Tally]]:
    """Count each test's results before its break and after it. The nights in a row on which it failed come after."""
    before: dict[str, Tally] = defaultdict(Tally)
    after: dict[str, Tally] = defaultdict(Tally)
    for key, result in results_in(run, keys, failed_in=run).items():
        after[key] += _tally(result)
    for _, results in Timeline.before(context, run).follow(keys):
        for key, result in results.items():
            is_after = result.status == "failed" and not before[key].runs
            (after if is_after else before)[key] += _tally(result)
    return {key: (before[key], after[key]) for key in keys}
