"""What every form of report shows: runs and their triage, with the most urgent tests first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torchrepro.investigate.findings import KINDS, Triage, TriagedTest
from torchrepro.model.provenance import Doubt
from torchrepro.model.record import MAX_LISTED, Case, Counts, Record, case_key
from torchrepro.model.run import Run
from torchrepro.report.digest import Digest
from torchrepro.util.errors import Conclusion, worst
from torchrepro.util.units import plural

# A run with no triage has only "failed" and "flaky".
_HEADINGS = {"new": KINDS["new"], "failed": "Failures", **KINDS, "flaky": "Flaky"}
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


def log_tail(run: Run, index: int) -> str:
    if not run.has_log(index):
        return ""
    path = run.log(index)
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL))
        return file.read(_LOG_TAIL).decode(errors="replace")


@dataclass
class ReportedTest:
    finding: TriagedTest
    flaky: bool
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
        return sum((record.counts for record in self.records), Counts())

    @property
    def subject(self) -> str:
        return f"{self.records[0].platform} at {self.records[0].sha[:12]}"

    @property
    def doubts(self) -> list[Doubt]:
        """Why a success would not be the commit's."""
        doubts = (doubt for record in self.records for doubt in record.provenance.doubts(Doubt.UNTRUSTED))
        return list(dict.fromkeys(doubts))

    @property
    def verdict(self) -> str:
        if self.conclusion == Conclusion.SUCCESS and self.doubts:
            return f"Passed, but this run {self.doubts[0]}"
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
            for kind, findings, total in _findings(run.record, triage):
                section = sections[kind]
                section.total += total
                for finding in findings[: MAX_LISTED - len(section.entries)]:
                    key = case_key(finding.id, finding.variant)
                    section.entries.append(ReportedTest(finding, key in flaky))
                    if len(section.entries) <= _MAX_DETAILED:
                        wanted[key] = section.entries[-1]
            for case in cases(run) if wanted else ():
                if case.status in ("failed", "flaky") and (entry := wanted.get(case.key)):
                    entry.attempts, entry.details = case.attempts[:9], _end_of(case.details)
        return [section for section in sections.values() if section.total]


def _end_of(details: str) -> str:
    """A traceback says most in its last lines."""
    return details if len(details) <= _MAX_DETAILS else "...\n" + details[-_MAX_DETAILS:]


def _findings(record: Record, triage: Triage | None) -> Iterator[tuple[str, list[TriagedTest], int]]:
    def plain(case: Case) -> TriagedTest:
        return TriagedTest(id=case.id, category=record.category, variant=case.variant, message=case.message)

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
