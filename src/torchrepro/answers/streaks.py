"""Follow each failure of a run back through the nights, to where it began or to what is known about it.

An answer carries over to the next night for as long as the test keeps failing in the same way. It does not if:

- the test passed, was skipped or failed in another way in between;
- a commit in between says that it reverts the culprit;
- upstream's history was rewritten, and the night lacks the answer's commits;
- the verdict put the failure down to chance, which a second night makes unlikely.

A carried answer is unchecked until the night's own search comes to it again: see `checks.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from torchrepro.answers.checks import is_of_history
from torchrepro.answers.stored import Blame, NightAnswer, load_answers
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.model.listing import key_of
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.results.signature import can_search_between, same_failure
from torchrepro.results.status import Result
from torchrepro.store.runs import Query, RunStore
from torchrepro.triage.timeline import Timeline
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in


@dataclass
class Streak:
    """The nights in a row on which a test failed as it does now. A night that did not plan it is passed over."""

    case: Case
    first: Run  # The earliest of them, as far back as it was followed.
    answer: NightAnswer | None = None
    has_start: bool = False  # The night before `first` was seen, and is no part of the streak.
    failed_otherwise_at: str | None = None  # That night's commit, if the test had another error there.


def streaks_of(context: Context, run: Run) -> dict[str, Streak]:
    """Find the streak of each test that failed in the run, by the test's key.

    Every investigation copies the answers that still hold, so it is usually enough to read one earlier night.
    """
    own = _stored(context, run, run)
    streaks = {case.key: Streak(case, run, own.get(case.key)) for case in run.results() if case.status == "failed"}
    waiting = {key: streak for key, streak in streaks.items() if not streak.answer}
    for attempt, results in Timeline(run, _earlier_attempt(context, run)).follow(waiting):
        answers = _stored(context, attempt, run)
        for key in results.keys() & answers:
            if _is_alike(results[key], waiting[key].case):
                waiting.pop(key).answer = answers[key]
    timeline = Timeline.before(context, run, with_own_commit=True)
    for night, results in timeline.follow(waiting):
        _go_back(context, run, night, results, waiting)
    _take_late_answers(context, run, timeline, [streak for streak in streaks.values() if streak.answer])
    return streaks


def _take_late_answers(context: Context, run: Run, timeline: Timeline, streaks: list[Streak]) -> None:
    """Replace each unfinished answer that was copied from a night whose search has since ended, on another host."""
    waiting = {
        streak.case.key: streak
        for streak in streaks
        if streak.answer and streak.answer.finding.unfinished and streak.answer.since != run.record.id
    }
    for night in timeline.nights_while(waiting):
        for key, late in _stored(context, night, run).items():
            copied = waiting[key].answer if key in waiting else None
            is_ended = not late.finding.unfinished and not VERDICTS[late.finding.verdict].is_chance
            if copied and copied.since == late.since and is_ended and not _was_reverted(context, late, night, run):
                waiting.pop(key).answer = late
        for key, streak in list(waiting.items()):
            if streak.answer and streak.answer.since == night.record.id:  # Its failure began here.
                del waiting[key]


def _go_back(context: Context, run: Run, night: Run, results: dict[str, Result], waiting: dict[str, Streak]) -> None:
    """Extend the waiting streaks back to `night`. One that ends there, or finds an answer there, leaves `waiting`."""
    alike = []
    for key, case in results.items():
        streak = waiting[key]
        is_same_commit = night.record.sha == streak.first.record.sha and commit_in(night) == commit_in(streak.first)
        if _is_alike(case, streak.case):
            alike.append(key)
        # A skip ends a streak, as the test may be fixed and broken again behind it. Within one commit it cannot be.
        elif not (is_same_commit and case.status in ("failed", "skipped")):
            waiting.pop(key).has_start = True
            if case.status == "failed" and can_search_between(case, streak.case):
                streak.failed_otherwise_at = night.record.sha
    answers = _stored(context, night, run) if alike else {}
    for key in alike:
        answer = answers.get(key)
        if answer and (VERDICTS[answer.finding.verdict].is_chance or _was_reverted(context, answer, night, run)):
            waiting.pop(key).has_start = True
            continue
        waiting[key].first = night
        if answer:
            waiting.pop(key).answer = answer


def _is_alike(earlier: Result, case: Case) -> bool:
    return earlier.status == "failed" and same_failure(earlier, case)


def _was_reverted(context: Context, answer: NightAnswer, night: Run, run: Run) -> bool:
    """Tell whether the blamed commit was reverted since `night`. If so, it was relanded or another is at fault."""
    blame = Blame.of(answer.finding)
    if blame is None or night.record.sha == run.record.sha:
        return False
    ends = night.record.sha, run.record.sha
    return blame.commit in context.workspace.once(("reverted", *ends), lambda: context.mirror.reverted(*ends))


def _stored(context: Context, night: Run, run: Run) -> dict[str, NightAnswer]:
    """Load a night's answers as they stand for `run`."""
    stored = load_answers(context, night)
    answers = (one for one in (stored.answers if stored else ()) if is_of_history(context, one.finding, run.record.sha))
    return {one.key: one if night is run else _carried(one) for one in answers}


def _carried(answer: NightAnswer) -> NightAnswer:
    """Copy an answer, without what held only for its own night's search."""
    return structs.replace(answer, needs_compile=False, why_open=answer.why_open if answer.finding.unfinished else "")


def _earlier_attempt(context: Context, run: Run) -> Iterator[Run]:
    """Yield the earlier attempt of the same job, if any. It is no baseline, but it may have been investigated."""
    record, store = run.record, RunStore(context)
    job = replace(Query.of_job(context.config, record.category), sha=record.sha, group_key=key_of(record.group))
    try:
        yield from store.open_jobs(listing for listing in store.find(job) if listing.id < record.id)
    except UsageError as unreadable:
        context.progress.warn(f"An earlier attempt cannot be read, and is skipped. {unreadable.cause}")
