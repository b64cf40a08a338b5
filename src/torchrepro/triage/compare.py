"""Sort a run's tests by how they differ from earlier runs. Nothing here is cut short for display."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain

from torchrepro.model.record import Case, Status
from torchrepro.model.run import Run
from torchrepro.model.testid import file_of, is_case, test_name
from torchrepro.results.signature import same_failure
from torchrepro.triage.result import Earlier

EXECUTED = ("passed", "failed", "flaky")


def results_of(run: Run, keys: Collection[str]) -> dict[str, Case]:
    """A file has a result of its own only when it fails as a whole. Where its cases ran instead, it has passed."""
    files = {key.partition(" ")[0]: key for key in keys if not is_case(key)}
    found: dict[str, Case] = {}
    for case in run.results():
        if case.key in keys:
            found[case.key] = case
        elif files and case.status in EXECUTED and (file := file_of(case.id)) in files:
            found.setdefault(files[file], Case(file, "passed", ("passed",), case.step))
    return found


class Comparison:
    def __init__(self, run: Run, earlier: Sequence[Run]) -> None:
        """`earlier` has the nearest first."""
        self._run, self._earlier = run, earlier
        self._now: dict[str, Status] = {}
        self._troubled: dict[str, Case] = {}
        for case in run.results():
            self._now[case.key] = case.status
            if case.status in ("failed", "flaky"):
                self._troubled[case.key] = case

    @cached_property
    def _pasts(self) -> list[dict[str, Status]]:
        """For each earlier run, how the tests that are troubled now went."""
        return [{key: case.status for key, case in results_of(run, self._troubled).items()} for run in self._earlier]

    @cached_property
    def _changed(self) -> set[str]:
        """The troubled tests that, when they last ran, had the status that they have now and another error."""
        changed, waiting = set(), set(self._troubled)
        for run, statuses in zip(self._earlier, self._pasts, strict=True):
            ran = {key for key in waiting if statuses.get(key) in EXECUTED}
            waiting -= ran
            if again := {key for key in ran if statuses[key] == self._now[key]}:
                cases = (case for case in run.results() if case.key in again)
                changed |= {case.key for case in cases if not same_failure(case, self._troubled[case.key])}
        return changed

    def failed_otherwise(self) -> int:
        """How many of the new failures follow another failure of their test."""
        return sum(self._now[key] == "failed" for key in self._changed)

    def history(self, case: Case) -> list[Earlier]:
        if case.key not in self._troubled:
            return []
        return [
            Earlier(run.record.id, run.record.sha, run.record.started, statuses.get(case.key, "not-run"))
            for run, statuses in zip(self._earlier, self._pasts, strict=True)
        ]

    def troubled(self) -> Iterator[tuple[str, Case]]:
        """Each failed test and each that is newly flaky, with its key in KINDS."""
        for case in self._troubled.values():
            # Tiers differ from night to night, so the run before may not be the last that ran this test.
            last = next((past[case.key] for past in self._pasts if past.get(case.key) in EXECUTED), None)
            is_old = last == case.status and case.key not in self._changed
            if case.status == "failed":
                yield "still_failing" if is_old else "new", case
            elif case.passed_alone:
                yield "possibly_order_dependent", case
            elif not is_old:
                yield "newly_flaky", case

    def gone(self) -> Iterator[tuple[str, Case]]:
        """Earlier failures that pass now, and tests that no longer run. An absent test is never fixed."""
        if not self._earlier:
            return
        record = self._run.record
        files_run = {file_of(key) for key in self._now}
        unproven = {step.test for step in record.steps if step.outcome != "passed" or "-k" in step.argv}
        passing_files = {file for file in files_run if test_name(file) not in unproven}
        before = self._earlier[0]
        not_failed = (case for case in before.results() if case.status in ("passed", "flaky"))
        for case in chain(before.listed("failed"), not_failed, self._failed_when_last_run()):
            # A file that failed as a whole has the file's path as its id.
            status = self._now.get(case.key, "passed" if case.id in passing_files else None)
            if case.status == "failed" and status == "passed":
                yield "fixed", case
            elif status in (None, "skipped") and not record.filtered and case.id not in files_run:
                yield "no_longer_run", case

    def _failed_when_last_run(self) -> Iterator[Case]:
        """Tests that pass now, and that the run before left out."""
        failures = (case for run in self._earlier[1:] for case in run.listed("failed"))
        waiting = {case.key for case in failures if self._now.get(case.key) == "passed"}
        for run in self._earlier:
            if not waiting:
                return
            for case in run.results():
                if case.key in waiting and case.status in EXECUTED:
                    waiting.remove(case.key)
                    if case.status == "failed" and run is not self._earlier[0]:
                        yield case
