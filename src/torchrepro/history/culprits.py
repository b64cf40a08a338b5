"""What `investigate` found for each job, and which of a test's failures each answer explains."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from torchrepro.bisect.nights.stored import Blame, load_answers
from torchrepro.history.grid import GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.jobs import IndexedJob
from torchrepro.history.nights import TestedNight
from torchrepro.model.record import Moment, Record, case_key, now
from torchrepro.model.run import Origin, Run
from torchrepro.workspace.context import Context

_STREAK = re.compile("f[-sf]*")


class _Answer(Struct, frozen=True):
    blame: Blame | None
    since: str  # The first run that failed in this way.


class _Answers(Struct, frozen=True):
    updated: Moment
    tests: dict[str, _Answer]


class _Asked(Struct, frozen=True):
    when: Moment
    answers: _Answers | None


class Attribution(Struct, frozen=True):
    blame: Blame
    night: int  # The one that was investigated.


class Culprits:
    def __init__(self, context: Context, index: HistoryIndex, nights: Sequence[TestedNight], categories: list[str]):
        self._nights = nights
        self._answers: dict[tuple[str, str], dict[int, _Answer]] = defaultdict(dict)
        for category in categories:
            jobs = [(place, job) for place, night in enumerate(nights) for job in night.jobs_of(category)]
            for place, job in jobs:
                answers = _answers_of(context, index, job, is_latest=place == jobs[-1][0])
                for key, answer in answers.tests.items() if answers else ():
                    self._answers[category, key].setdefault(place, answer)

    def of(self, row: GridRow) -> dict[int, Attribution]:
        """By night. An answer holds from the run that it names until the next answer, and never across a pass."""
        answers, statuses = self._answers.get((row.category, case_key(row.id, row.variant))), row.trend.row
        found: dict[int, Attribution] = {}
        for streak in _STREAK.finditer(statuses) if answers else ():
            failed = [night for night in range(*streak.span()) if statuses[night] == "f"]
            for place, answer in sorted((answers or {}).items()):
                for night in self._from(answer, place, failed, row.category) if place in failed else ():
                    found.pop(night, None)
                    if answer.blame:
                        found[night] = Attribution(answer.blame, place)
        return found

    def _from(self, answer: _Answer, place: int, failed: list[int], category: str) -> list[int]:
        runs = {job.run: night for night in failed for job in self._nights[night].jobs_of(category)}
        is_older = answer.since < min(runs)  # Than the nights that are shown.
        first = runs.get(answer.since, 0 if is_older else place)
        return [night for night in failed if night >= min(first, place)]


def _answers_of(context: Context, index: HistoryIndex, job: IndexedJob, is_latest: bool) -> _Answers | None:
    """This host's are read each time. The registry's cost a pull, so they are kept."""
    record = job.record
    if record is None or not record.counts.failed:
        return None
    own = _load(context.without_registry(), record)
    if context.registry is None:
        return own
    key = f"{context.registry.repository} {job.run}"
    asked = index.get("answers", key, _Asked)
    if asked is None or _is_worth_asking_again(asked, record, is_latest):
        asked = _Asked(now(), _load(context, record) or (asked.answers if asked else None))
        index.put("answers", key, asked)
        index.commit()
    return max(filter(None, (own, asked.answers)), key=lambda answers: answers.updated, default=None)


def _is_worth_asking_again(asked: _Asked, record: Record, is_latest: bool) -> bool:
    """An old night is seldom investigated, so it is asked about only when its age has grown by half."""
    answers = asked.answers.tests.values() if asked.answers else ()
    if sum(bool(answer.blame and answer.blame.is_proved) for answer in answers) >= record.counts.failed:
        return False
    return is_latest or now() - asked.when > (asked.when - (record.finished or record.started)) / 2


def _load(context: Context, record: Record) -> _Answers | None:
    # Answers are kept by the run's id, so its folder need not be fetched. They tell variants apart.
    stored = load_answers(context, Run(context.home.runs / record.id, record, Origin.REGISTRY))
    if stored is None:
        return None
    return _Answers(stored.updated, {one.key: _Answer(Blame.of(one.finding), one.since) for one in stored.answers})
