"""What every form of report shows: runs and their triage, with the most urgent tests first."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import MAX_LISTED, Case, Counts, Record, case_key
from torchrepro.model.run import Run
from torchrepro.report.digest import Digest
from torchrepro.runner.cut_off import failures_so_far
from torchrepro.triage.result import KINDS, Triage, TriagedTest
from torchrepro.util.errors import Conclusion, UsageError, worst
from torchrepro.util.units import plural

# A run with no triage has only "failed" and "flaky".
_HEADINGS = {
    "cut_off": "Failed before the job was cut off",
    "new": KINDS["new"],
    "failed": "Failures",
    **KINDS,
    "flaky": "Flaky",
}
_VERDICTS = {
    Conclusion.SUCCESS: "Passed",
    Conclusion.SKIPPED: "Skipped: not everything ran",
    Conclusion.FAILURE: "Failed",
    Conclusion.ERROR: "Infrastructure error",
    Conclusion.CANCELLED: "Cancelled",
    Conclusion.RUNNING: "Not finished",
}
_MAX_DETAILED = 200
_MAX_DETAILS = 8000
_LOG_TAIL = 4000


def cases(run: Run) -> Iterator[Case]:
    """A record that travelled may have lost its results. It still lists its failed and flaky cases."""
    path = run.path / "results.jsonl"
    if path.is_file() and not path.is_symlink():
        return run.results()
    return iter([*run.record.failures, *run.record.flaky])


def cut_off_cases(run: Run) -> list[Case]:
    """The failures of steps that never ended. The record has none of them, but the logs and reports do."""
    steps = [
        index
        for index, step in enumerate(run.record.steps)
        if step.outcome in ("cancelled", "running", "error") and step.started and not step.counts.executed
    ]
    folder = run.path / "reports"  # In a stranger's, a link could lead to one of this host's files.
    if steps and (run.is_own or not any(path.is_symlink() for path in (folder, *folder.rglob("*")))):
        with suppress(UsageError, OSError):
            return failures_so_far(run, steps)
    return []


def tally(found: Iterable[Case]) -> Counts:
    statuses = [case.status for case in found]
    return Counts(failed=statuses.count("failed"), flaky=statuses.count("flaky"))


def log_tail(run: Run, index: int, size: int = _LOG_TAIL) -> str:
    if not run.has_log(index):
        return ""
    path = run.log(index)
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")


@dataclass
class ReportedTest:
    finding: TriagedTest
    flaky: bool
    run: str = ""
    step: int | None = None
    attempts: tuple[str, ...] = ()
    details: str = ""


@dataclass
class ReportSection:
    kind: str
    heading: str
    total: int = 0
    entries: list[ReportedTest] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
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
        return run.record.counts + tally(self._cut_off[run.record.id])

    @cached_property
    def _cut_off(self) -> dict[str, list[Case]]:
        return {run.record.id: cut_off_cases(run) for run, _ in self.jobs}

    @property
    def subject(self) -> str:
        return f"{self.records[0].platform} at {self.records[0].sha[:12]}"

    @property
    def why_partial(self) -> list[PartialReason]:
        """Why a success would not be the commit's."""
        partial = (
            reason for record in self.records for reason in record.provenance.why_partial(PartialReason.PULL_REQUEST)
        )
        return list(dict.fromkeys(partial))

    @property
    def verdict(self) -> str:
        if self.conclusion == Conclusion.SUCCESS and self.why_partial:
            return f"Passed, but this run {self.why_partial[0]}"
        is_allowed = self.allows_failures and self.conclusion == Conclusion.FAILURE
        verdict = "Tests completed with failures" if is_allowed else _VERDICTS[self.conclusion]
        new = sum(section.total for section in self.sections if section.kind == "new")
        are_compared = all(triage.against for triage in self.triages if triage.new)
        counts = [*[plural(new, "new failure")] * bool(new and are_compared), *self.digest.counts]
        return f"{verdict}: {', '.join(counts)}" if counts else verdict

    @property
    def notes(self) -> list[str]:
        notes = [note for run, triage in self.jobs for note in (*run.record.notes, *(triage.notes if triage else ()))]
        return list(dict.fromkeys(notes))

    @property
    def changes(self) -> list[Triage]:
        """One for each pair of commits, as the jobs of a night usually share theirs."""
        changed = (t for t in self.triages if t.commits or t.packages or t.toolchain_changed)
        return list({(triage.against_sha, triage.sha): triage for triage in changed}.values())

    @cached_property
    def sections(self) -> list[ReportSection]:
        sections = {kind: ReportSection(kind, heading) for kind, heading in _HEADINGS.items()}
        for run, triage in self.jobs:
            wanted = {}
            flaky = {case.key for case in run.record.flaky}
            cut_off = self._cut_off[run.record.id]
            steps = {case.key: case.step for case in (*run.record.failures, *run.record.flaky, *cut_off)}
            for kind, findings, total in _findings(run.record, triage, cut_off):
                section = sections[kind]
                section.total += total
                for finding in findings[: MAX_LISTED - len(section.entries)]:
                    key = case_key(finding.id, finding.variant)
                    section.entries.append(ReportedTest(finding, key in flaky, run.record.id, steps.get(key)))
                    if len(section.entries) <= _MAX_DETAILED:
                        wanted[key] = section.entries[-1]
            for case in chain(cases(run), cut_off) if wanted else ():
                if case.status in ("failed", "flaky") and (entry := wanted.get(case.key)):
                    entry.attempts, entry.details = case.attempts[:9], _end_of(case.details)
        return [section for section in sections.values() if section.total]


def _end_of(details: str) -> str:
    """A traceback says most in its last lines."""
    return details if len(details) <= _MAX_DETAILS else "...\n" + details[-_MAX_DETAILS:]


def _findings(
    record: Record, triage: Triage | None, cut_off: list[Case]
) -> Iterator[tuple[str, list[TriagedTest], int]]:
    def plain(case: Case) -> TriagedTest:
        return TriagedTest(id=case.id, category=record.category, variant=case.variant, message=case.message)

    yield "cut_off", [*map(plain, cut_off)], len(cut_off)
    sorted_out: set[tuple[str, str]] = set()
    if triage:
        for kind in KINDS:
            findings: list[TriagedTest] = getattr(triage, kind)
            sorted_out.update((finding.id, finding.variant) for finding in findings)
            yield kind, findings, triage.totals.get(kind, len(findings))
    else:
        yield "failed", [plain(case) for case in record.failures], record.counts.failed
    flaky = [plain(case) for case in record.flaky if (case.id, case.variant) not in sorted_out]
    yield "flaky", flaky, len(flaky)
