"""Gather what every form of report shows: runs and their triage, with the most urgent tests first.

A section lists up to 1,000 tests and has the tracebacks of the first 200, so that a very red night can still be read.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import MAX_LISTED, Case, Counts, Record, case_key
from torchrepro.model.run import Run
from torchrepro.report.digest import Digest
from torchrepro.runner.cut_off import failures_so_far
from torchrepro.triage.result import KINDS, Triage, TriagedTest
from torchrepro.util.errors import Conclusion, UsageError, worst
from torchrepro.util.text import without_credentials
from torchrepro.util.units import plural

# A run with no triage has only "failed" and "flaky".
_HEADINGS = {
    "cut_off": "Failed before the job was cut off",
    "new": KINDS["new"],
    "failed": "Failures",
    **KINDS,
    "flaky": "Flaky",
}
_TITLES = {
    Conclusion.SUCCESS: "Passed",
    Conclusion.SKIPPED: "Skipped: not everything ran",
    Conclusion.FAILURE: "Failed",
    Conclusion.ERROR: "Infrastructure error",
    Conclusion.CANCELLED: "Cancelled",
    Conclusion.RUNNING: "Not finished",
}
_MAX_DETAILED = 200
_MAX_DETAILS = 8000  # Characters of a traceback.
_LOG_TAIL = 4000  # Bytes.


def cases(run: Run) -> Iterator[Case]:
    """Read a run's cases. A copy that lacks its results file still lists the failed and flaky ones in its record."""
    path = run.path / "results.jsonl"
    if path.is_file() and not path.is_symlink():
        return run.results()
    return iter([*run.record.failures, *run.record.flaky])


def cut_off_cases(run: Run) -> list[Case]:
    """Find the failures of steps that never ended. The record lacks them, but the logs and XML reports have them."""
    steps = [
        index
        for index, step in enumerate(run.record.steps)
        if step.outcome in ("cancelled", "running", "error") and step.started and not step.counts.executed
    ]
    if steps and (run.is_own or not _has_links(run.path / "reports")):
        with suppress(UsageError, OSError):
            return failures_so_far(run, steps)
    return []


def _has_links(folder: Path) -> bool:
    """Look for symbolic links. In an untrusted run, one could lead to any of this host's files."""
    return any(path.is_symlink() for path in (folder, *folder.rglob("*")))


def tally(found: Iterable[Case]) -> Counts:
    """Count the failed and the flaky cases."""
    statuses = [case.status for case in found]
    return Counts(failed=statuses.count("failed"), flaky=statuses.count("flaky"))


def log_tail(run: Run, index: int, size: int = _LOG_TAIL) -> str:
    """Read the last `size` bytes of a step's log."""
    if not run.has_log(index):
        return ""
    path = run.log(index)
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")


def reason_to_show(record: Record) -> str:
    """Return the run's reason, unless its list of failed tests says the same."""
    is_listed = record.conclusion == Conclusion.FAILURE and record.failures
    return "" if is_listed else without_credentials(record.reason)


def command_to_show(record: Record) -> str:
    """Return the command that runs the job again. A build that succeeded needs none."""
    is_good_build = record.is_build and record.conclusion == Conclusion.SUCCESS
    return "" if is_good_build else without_credentials(record.reproduce)


@dataclass
class ReportedTest:
    """A test's row in a report."""

    test: TriagedTest
    flaky: bool
    run: str = ""
    step: int | None = None
    attempts: tuple[str, ...] = ()
    details: str = ""


@dataclass
class ReportSection:
    """The tests of one kind, such as the new failures. `total` also counts those that are not listed."""

    kind: str
    heading: str
    total: int = 0
    entries: list[ReportedTest] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """The jobs of a night, or one run, ready to be rendered."""

    jobs: Sequence[tuple[Run, Triage | None]]
    allows_failures: bool = False
    digest: Digest = field(default_factory=Digest)

    @property
    def records(self) -> list[Record]:
        return [run.record for run, _ in self.jobs]

    @property
    def triages(self) -> list[Triage]:
        return [triage for _, triage in self.jobs if triage]

    @property
    def conclusion(self) -> Conclusion:
        return worst(record.conclusion for record in self.records)

    @property
    def counts(self) -> Counts:
        return sum((self.counts_of(run) for run, _ in self.jobs), Counts())

    def counts_of(self, run: Run) -> Counts:
        """Count a run's cases, with the failures of its steps that were cut off."""
        return run.record.counts + tally(self._cut_off[run.record.id])

    @cached_property
    def _cut_off(self) -> dict[str, list[Case]]:
        return {run.record.id: cut_off_cases(run) for run, _ in self.jobs}

    @property
    def subject(self) -> str:
        return f"{self.records[0].platform} at {self.records[0].sha[:12]}"

    @property
    def why_partial(self) -> list[PartialReason]:
        """The reasons why this is not a full run of its commit. Being of a pull request is not one."""
        reasons = []
        for record in self.records:
            reasons += record.provenance.why_partial(PartialReason.PULL_REQUEST)
        return list(dict.fromkeys(reasons))

    @property
    def title(self) -> str:
        """The outcome in a few words, as in "Failed: 2 new failures, 1 culprit"."""
        if self.conclusion == Conclusion.SUCCESS and self.why_partial:
            return f"Passed, but this run {self.why_partial[0]}"
        is_allowed = self.allows_failures and self.conclusion == Conclusion.FAILURE
        title = "Tests completed with failures" if is_allowed else _TITLES[self.conclusion]
        counts = self.digest.counts
        new = sum(section.total for section in self.sections if section.kind == "new")
        if new and all(triage.against for triage in self.triages if triage.new):  # With no baseline, all count as new.
            counts = [plural(new, "new failure"), *counts]
        return f"{title}: {', '.join(counts)}" if counts else title

    @property
    def notes(self) -> list[str]:
        notes = []
        for run, triage in self.jobs:
            notes += run.record.notes
            notes += triage.notes if triage else []
        return list(dict.fromkeys(notes))

    @property
    def changes(self) -> list[Triage]:
        """The triages that saw commits or packages change. A night's jobs usually share a range, which is kept once."""
        changed = (t for t in self.triages if t.commits or t.packages or t.toolchain_changed)
        return list({(triage.against_sha, triage.sha): triage for triage in changed}.values())

    @cached_property
    def sections(self) -> list[ReportSection]:
        sections = {kind: ReportSection(kind, heading) for kind, heading in _HEADINGS.items()}
        for run, triage in self.jobs:
            _add_job(sections, run, triage, self._cut_off[run.record.id])
        return [section for section in sections.values() if section.total]


def _add_job(sections: dict[str, ReportSection], run: Run, triage: Triage | None, cut_off: list[Case]) -> None:
    record = run.record
    flaky = {case.key for case in record.flaky}
    steps = {case.key: case.step for case in (*record.failures, *record.flaky, *cut_off)}
    detailed = {}
    for kind, tests, total in _tests_by_kind(record, triage, cut_off):
        section = sections[kind]
        section.total += total
        for test in tests[: MAX_LISTED - len(section.entries)]:
            key = case_key(test.id, test.variant)
            section.entries.append(ReportedTest(test, key in flaky, record.id, steps.get(key)))
            if len(section.entries) <= _MAX_DETAILED:
                detailed[key] = section.entries[-1]
    if not detailed:  # The results can be large, so they are read only when needed.
        return
    for case in chain(cases(run), cut_off):
        if case.status in ("failed", "flaky") and case.key in detailed:
            entry = detailed[case.key]
            entry.attempts, entry.details = case.attempts[:9], _end_of(case.details)


def _end_of(details: str) -> str:
    """Shorten a traceback to its last lines, which say the most."""
    return details if len(details) <= _MAX_DETAILS else "...\n" + details[-_MAX_DETAILS:]


def _tests_by_kind(
    record: Record, triage: Triage | None, cut_off: list[Case]
) -> Iterator[tuple[str, list[TriagedTest], int]]:
    """Yield each kind of section with its tests, and with how many there are in all."""

    def plain(case: Case) -> TriagedTest:
        return TriagedTest(id=case.id, category=record.category, variant=case.variant, message=case.message)

    yield "cut_off", [*map(plain, cut_off)], len(cut_off)
    triaged: set[tuple[str, str]] = set()
    if triage:
        for kind in KINDS:
            tests: list[TriagedTest] = getattr(triage, kind)
            triaged.update((test.id, test.variant) for test in tests)
            yield kind, tests, triage.totals.get(kind, len(tests))
    else:
        yield "failed", [plain(case) for case in record.failures], record.counts.failed
    flaky = [plain(case) for case in record.flaky if (case.id, case.variant) not in triaged]
    yield "flaky", flaky, len(flaky)
