"""Follow each failure of a run back through the nights, to where it began or to what is known about it."""

from dataclasses import dataclass
from itertools import islice

from torchrepro.bisect.nights.stored import NightAnswer, load_answers
from torchrepro.investigate.compare import EXECUTED
from torchrepro.investigate.signature import signature
from torchrepro.investigate.triage import HISTORY_DEPTH
from torchrepro.model.run import Run
from torchrepro.store.history import baselines
from torchrepro.workspace.context import Context


@dataclass
class Streak:
    """The nights in a row on which a test failed as it does now. A night that did not run it is passed over."""

    first: Run  # As far back as it was followed.
    answer: NightAnswer | None = None
    has_start: bool = False  # The night before `first` was seen, and went another way.
    failed_otherwise_at: str | None = None  # That night's commit, if the test failed there too.


def _stored(context: Context, run: Run) -> dict[str, NightAnswer] | None:
    stored = load_answers(context, run)
    return {answer.key: answer for answer in stored.answers} if stored else None


def streaks_of(context: Context, run: Run) -> dict[str, Streak]:
    """By each failed test's key. Every investigation copies the answers that still hold, so one night back is usual."""
    failures = run.listed("failed")
    own = _stored(context, run) or {}
    streaks = {case.key: Streak(run, own.get(case.key)) for case in failures}
    waiting = {case.key: signature(case) for case in failures if case.key not in own}
    for night in islice(baselines(context, run, with_own_commit=True), HISTORY_DEPTH) if waiting else ():
        alike = []
        for case in night.results():
            if case.key not in waiting or case.status not in EXECUTED:
                continue
            if case.status == "failed" and signature(case) == waiting[case.key]:
                alike.append(case.key)
                continue
            # What broke it in another way says nothing about this failure.
            streaks[case.key].has_start = True
            streaks[case.key].failed_otherwise_at = night.record.sha if case.status == "failed" else None
            del waiting[case.key]
        answers = _stored(context, night) if alike else None
        for key in alike:
            streaks[key].first = night
            if answers is not None:
                streaks[key].answer = answers.get(key)
                waiting.pop(key, None)
        if not waiting:
            break
    return streaks
