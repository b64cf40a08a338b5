"""Tie each of a test's failures to the culprit or suspect that `investigate` or `bisect` stored for it.

An answer holds from the first night that failed in that way until the test passes, is skipped or has another error, the
history is rewritten without its commit, or a later answer replaces it. Past the last night whose own search came to it,
it is marked as unchecked. History itself never bisects.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.answers.checks import holds
from torchrepro.answers.stored import Blame, NightAnswer, day_of, load_answers
from torchrepro.history.failures import FailedCases
from torchrepro.history.grid import GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.jobs import IndexedJob
from torchrepro.history.nights import TestedNight
from torchrepro.model.record import Moment, Record, case_key, now
from torchrepro.model.run import Origin, Run
from torchrepro.results.signature import same_failure
from torchrepro.triage.broken_build import is_broken_build
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import TorchreproError
from torchrepro.workspace.context import Context

_STREAK = re.compile("f[-sf]*")


class _Answer(Struct, frozen=True):
    blame: Blame | None
    since: str  # The first run that failed in this way.
    checked_in: str | None = None
    last_check: str = ""


class _Answers(Struct, frozen=True):
    updated: Moment
    tests: dict[str, _Answer]
    is_final: bool  # No answer is left unfinished or unchecked.


class _Asked(Struct, frozen=True):
    """What the registry had for a job when it was last asked."""

    when: Moment
    answers: _Answers | None


class Attribution(Struct, frozen=True):
    """The commit that a failure is blamed on."""

    blame: Blame
    night: int  # The one that was investigated.
    unchecked: str = ""  # When it was last checked, in words, if that was before the night of the failure.


class Culprits:
    """The answers of the nights. A night's are read only when a failure needs them, since each may cost a pull."""

    def __init__(
        self, context: Context, index: HistoryIndex, nights: Sequence[TestedNight], failed: FailedCases
    ) -> None:
        self._context, self._index, self._nights, self._failed = context, index, nights, failed
        self._answers: dict[tuple[str, int], dict[str, _Answer]] = {}
        self._updated: dict[tuple[str, int], list[str]] = {}
        self.in_full = lru_cache(maxsize=8)(self._in_full)

    def of(self, row: GridRow) -> dict[int, Attribution]:
        """Map each night on which the test failed to its culprit or suspect, where it has one."""
        by_night: dict[int, Attribution] = {}
        for streak in _STREAK.finditer(row.trend.row):
            by_night |= {night: found for night, found in self._in(row, range(*streak.span())) if found}
        return by_night

    def proved(self, row: GridRow) -> list[int]:
        """List the nights on which the test's failure has a proved culprit."""
        return [night for night, found in self.of(row).items() if found.blame.is_proved]

    def stamp(self, category: str, place: int) -> str:
        """A hash that changes whenever the answers of that night do."""
        self._of_night(category, place)
        return digest_of(self._updated[category, place])

    def _in_full(self, category: str, place: int) -> dict[str, NightAnswer]:
        """Load a night's own answers with their evidence, which is too large to keep for every night."""
        records = [job.record for job in reversed(self._nights[place].jobs_of(category)) if job.record]
        found = (
            load_answers(self._context, _run_of(self._context, one))
            for one in records
            if self._of_night(category, place)
        )
        return {answer.key: answer for stored in found if stored for answer in stored.answers}

    def of_failing(self, row: GridRow) -> Attribution | None:
        """The culprit or suspect of the test's latest failure, if it is still failing."""
        if row.trend.failing_since is None:
            return None
        _, found = next(self._in(row, range(row.trend.failing_since, len(self._nights))), (0, None))
        return found

    def _in(self, row: GridRow, streak: range) -> Iterator[tuple[int, Attribution | None]]:
        """Yield the failed nights of one streak that an answer reaches, newest first, each with its attribution."""
        key = case_key(row.id, row.variant)
        failed = [night for night in streak if row.trend.row[night] == "f"]
        runs = {job.run: night for night in failed for job in self._nights[night].jobs_of(row.category)}
        for place in failed[::-1]:
            answer = self._of_night(row.category, place).get(key) if failed else None
            if answer is None:
                continue
            is_older = answer.since < min(runs)  # Than the nights that are shown.
            first = min(place, runs.get(answer.since, 0 if is_older else place))
            last, checked = self._last_alike(row, place, failed, answer.blame), runs.get(answer.checked_in or "", -1)
            last_check = answer.last_check or f"found on {day_of(answer.since)} and unchecked since"  # An old index.
            while failed and failed[-1] >= first:
                night = failed.pop()
                unchecked = last_check if night > checked else ""
                yield night, Attribution(answer.blame, place, unchecked) if answer.blame and night <= last else None

    def _last_alike(self, row: GridRow, place: int, failed: list[int], blame: Blame | None) -> int:
        """Find the last night that the answer of `place` holds for. A skip, another error or a rewrite ends it."""
        last = place
        for night in (night for night in failed if night > place):
            first, later = (self._failed.of(row, self._nights[one]) for one in (place, night))
            if "s" in row.trend.row[last:night] or not same_failure(first, later):
                break
            if blame and self._lacks(self._nights[night], blame.commit):
                break
            last = night
        return last

    @cached_property
    def _latest_history(self) -> set[str] | None:
        """The commits that the last night has, or None if git cannot tell."""
        with suppress(TorchreproError):
            return set(self._context.mirror.ancestors(self._nights[-1].sha))
        return None

    def _lacks(self, night: TestedNight, commit: str) -> bool:
        """Tell whether a rewrite took the commit from a night. What the last night still has was never dropped."""
        latest = self._latest_history
        return latest is not None and commit not in latest and not holds(self._context, night.sha, commit)

    def _of_night(self, category: str, place: int) -> dict[str, _Answer]:
        if (category, place) not in self._answers:
            is_latest = not any(night.jobs_of(category) for night in self._nights[place + 1 :])
            tests: dict[str, _Answer] = {}
            updated = self._updated[category, place] = []
            for job in reversed(self._nights[place].jobs_of(category)):  # The first job's answers win.
                if answers := _answers_of(self._context, self._index, job, is_latest):
                    tests |= answers.tests
                    updated.append(str(answers.updated))
            self._answers[category, place] = tests
        return self._answers[category, place]


def _answers_of(context: Context, index: HistoryIndex, job: IndexedJob, is_latest: bool) -> _Answers | None:
    """Load a job's answers. This host's are read each time. The registry's cost a pull, so the index keeps them."""
    record = job.record
    if record is None or not (record.counts.failed or is_broken_build(record)):
        return None
    own = _load(context.without_registry(), record)
    if context.registry is None:
        return own
    key = f"{context.registry.repository} {job.run}"
    asked = index.get("answers", key, _Asked)
    is_final = asked and asked.answers and asked.answers.is_final
    may_have_more = not is_final and f"answers-{job.run}" in context.registry.tags
    if asked is None or may_have_more or _is_worth_asking_again(asked, record, is_latest):
        asked = _Asked(now(), _load(context, record) or (asked.answers if asked else None))
        index.put("answers", key, asked)
        index.commit()
    copies = sorted(filter(None, (own, asked.answers)), key=lambda answers: answers.updated)
    if len(copies) < 2:
        return next(iter(copies), None)
    return replace(copies[1], tests=copies[0].tests | copies[1].tests)  # A bisection by hand answers only some.


def _is_worth_asking_again(asked: _Asked, record: Record, is_latest: bool) -> bool:
    """Whether to pull again. Answers seldom change, so an old night is asked about when its age has grown by half."""
    answers = asked.answers.tests.values() if asked.answers else ()
    if sum(bool(one.blame and one.blame.is_proved and one.checked_in == record.id) for one in answers) >= max(
        record.counts.failed, 1
    ):
        return False
    return is_latest or now() - asked.when > (asked.when - (record.finished or record.started)) / 2


def _run_of(context: Context, record: Record) -> Run:
    # Answers are kept by the run's id, so its folder need not be fetched. They tell variants apart.
    return Run(context.home.runs / record.id, record, Origin.REGISTRY)


def _load(context: Context, record: Record) -> _Answers | None:
    run = _run_of(context, record)
    if (stored := load_answers(context, run)) is None:
        return None
    tests = {
        one.key: _Answer(Blame.of(one.finding), one.since, one.checked_in, one.last_check) for one in stored.answers
    }
    return _Answers(stored.updated, tests, not any(one.is_open(run) for one in stored.answers))
