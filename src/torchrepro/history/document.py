"""Turn a history into the document that `--json` prints."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import msgspec

from torchrepro.history.grid import GridRow
from torchrepro.history.jobs import IndexedJob
from torchrepro.history.nights import TestedNight
from torchrepro.history.packed import STATUSES
from torchrepro.history.query import History
from torchrepro.model.record import Counts


def history_document(history: History, limit: int) -> dict[str, Any]:
    """The whole document, with the worst `limit` tests of each kind."""
    rows = {(row.category, row.number): row for row in chain.from_iterable(history.worst(limit).values())}
    return {
        "platform": history.context.config.name,
        "suite": history.context.config.other_suite,
        "nights": [night_document(night, job_document) for night in history.nights],
        "totals": history.grid.totals,
        "tests": [_test(history, row) for row in rows.values()],
        "notes": history.notes,
    }


def night_document(night: TestedNight, describe: Callable[[IndexedJob], dict[str, Any]]) -> dict[str, Any]:
    """A night's entry, with its jobs as `describe` gives them."""
    jobs = [describe(job) for job in night.jobs]
    identity = {"sha": night.sha, "date": night.date, "unverified": night.is_unverified}
    return identity | {"conclusions": night.conclusions, "jobs": jobs}


def job_document(job: IndexedJob) -> dict[str, Any]:
    return {
        "category": job.category,
        "run": job.run,
        "conclusion": job.conclusion,
        "reason": job.reason,
        "missing": job.is_missing,
        "counts": msgspec.to_builtins(job.record.counts if job.record else Counts()),
    }


def _test(history: History, row: GridRow) -> dict[str, Any]:
    def commit(night: int | None) -> str | None:
        return None if night is None else history.nights[night].sha

    trend, slower, found = row.trend, row.slower, history.culprits.of_failing(row)
    check = {"checked": not found.unchecked, "last_check": found.unchecked} if found else {}
    return {
        "id": row.id,
        "variant": row.variant,
        "category": row.category,
        "failing_since": commit(trend.failing_since),
        "last_failed": commit(trend.last_failed),
        "last_passed": commit(trend.last_passed),
        "message": history.message(row),
        "culprit": msgspec.to_builtins(found.blame) | check if found else None,
        "times_fixed": trend.times_fixed,
        "flake_rate": trend.flake_rate,
        "slower": slower and {"since": commit(slower.night), "before": slower.before, "after": slower.after},
        "statuses": list(map(STATUSES.__getitem__, trend.row)),
    }
