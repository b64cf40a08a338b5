"""What the records of the bad night and of those before it say about how steadily a test fails."""

from collections import defaultdict
from collections.abc import Collection
from itertools import islice

from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.search.posterior import Tally
from torchrepro.store.baselines import baselines
from torchrepro.triage.triage import HISTORY_DEPTH
from torchrepro.workspace.context import Context

_TRIES_IN_A_PROCESS = 3  # run_test.py's. They share their state, so they count as one.


def _tally(case: Case) -> Tally:
    if case.status == "failed":
        return Tally(bad=max(len(case.attempts) // _TRIES_IN_A_PROCESS, 1))
    return {"passed": Tally(good=1), "flaky": Tally(bad=1, good=1)}.get(case.status, Tally())


def recorded_tallies(context: Context, run: Run, keys: Collection[str]) -> dict[str, tuple[Tally, Tally]]:
    """For each test, before its break and after. The nights in a row on which it failed come after."""
    before: dict[str, Tally] = defaultdict(Tally)
    after: dict[str, Tally] = defaultdict(Tally)
    for night in (run, *islice(baselines(context, run), HISTORY_DEPTH)):
        for case in night.results():
            if case.key in keys:
                is_after = night is run or (case.status == "failed" and not before[case.key].runs)
                (after if is_after else before)[case.key] += _tally(case)
    return {key: (before[key], after[key]) for key in keys}
