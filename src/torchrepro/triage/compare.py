"""Sort a run's tests by how they differ from earlier runs. Nothing here is cut short for display."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import file_of, is_case
from torchrepro.results.signature import same_failure
from torchrepro.results.status import EXECUTED, TestStatus, results_in, statuses_in
from torchrepro.triage.result import Earlier
from torchrepro.triage.timeline import Timeline


@dataclass
class _Past:
    """How the tests that are failed or flaky in a run did on the nights before it."""

    nights: list[tuple[Run, dict[str, TestStatus]]] = field(default_factory=list)
    # These are about the last night that executed each test.
    last: dict[str, TestStatus] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # It had the same status, but another error.


class Comparison:
    """A run beside the nights before it."""

    def __init__(self, run: Run, timeline: Timeline) -> None:
        self._run, self._timeline = run, timeline
        self._troubled: dict[str, Case] = {}  # The failed and the flaky.
        self._now = statuses_in(run)
        if run.record.counts.failed or run.record.counts.flaky:
            for case in run.results():
                if case.status in ("failed", "flaky") and case.status == self._now[case.key]:
                    self._troubled[case.key] = case

    @cached_property
    def _past(self) -> _Past:
        past = _Past()
        for night, results in self._timeline.follow(self._troubled):
            past.nights.append((night, {key: then.status for key, then in results.items()}))
            for key, then in results.items():
                if key in past.last or then.status not in EXECUTED:
                    continue
                past.last[key], case = then.status, self._troubled[key]
                if isinstance(then, Case) and then.status == case.status and not same_failure(then, case):
                    past.changed.add(key)
        return past

    def failed_otherwise(self) -> int:
        """Count the new failures whose test failed with another error when it last ran."""
        return sum(self._now[key] == "failed" for key in self._past.changed)

    def history(self, case: Case) -> list[Earlier]:
        """A failed or flaky test's status on each earlier night, the nearest first."""
        if case.key not in self._troubled:
            return []
        return [
            Earlier(night.record.id, night.record.sha, night.record.started, statuses.get(case.key, "not-run"))
            for night, statuses in self._past.nights
        ]

    def troubled(self) -> Iterator[tuple[str, Case]]:
        """Yield each failed test and each that is newly flaky, with its key in KINDS."""
        for key, case in self._troubled.items():
            is_old = self._past.last.get(key) == case.status and key not in self._past.changed
            if case.status == "failed":
                yield "still_failing" if is_old else "new", case
            elif case.passed_alone:
                yield "possibly_order_dependent", case
            elif not is_old:
                yield "newly_flaky", case

    def gone(self) -> Iterator[tuple[str, Case]]:
        """Yield the earlier failures that pass, and the tests that stopped running. An absent test is never fixed."""
        nights = list(self._timeline.nights())
        if not nights:
            return
        before = nights[0]
        for case in self._passing(before, before.listed("failed")):
            yield "fixed", case
        for case in self._fixed_since_older_nights(nights):
            yield "fixed", case
        if self._run.record.filtered:
            return
        files_run = {file_of(key) for key in self._now}
        not_failed = (case for case in before.results() if case.status in ("passed", "flaky"))
        for case in chain(before.listed("failed"), not_failed):
            status = self._now.get(case.key)
            if status == "skipped" or (status is None and case.id not in files_run):
                yield "no_longer_run", case

    def _passing(self, night: Run, failures: list[Case]) -> list[Case]:
        """Those of a night's failures that pass in this run."""
        files = {case.key for case in failures if not is_case(case.id)}
        results = results_in(self._run, files, failed_in=night) if files else {}
        passed_files = {key for key, result in results.items() if result.status == "passed"}
        return [case for case in failures if case.key in passed_files or self._now.get(case.key) == "passed"]

    def _fixed_since_older_nights(self, nights: list[Run]) -> Iterator[Case]:
        """Yield the tests that pass, that the night before left out, and that failed when they last ran."""
        waiting = {case.key for night in nights[1:] for case in self._passing(night, night.listed("failed"))}
        for night, results in self._timeline.follow(waiting):
            for key, then in results.items():
                if then.status in EXECUTED:
                    waiting.remove(key)
                if then.status == "failed" and night is not nights[0]:
                    yield then
