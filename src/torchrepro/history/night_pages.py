"""Write each night's report, bisection and logs into the site. A night is rendered again only when it has changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.answers.stored import Blame, NightAnswer
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.history.culprits import Attribution
from torchrepro.history.jobs import IndexedJob
from torchrepro.history.query import History
from torchrepro.history.site_files import NIGHTS, start_of, write_file
from torchrepro.model.record import BUILD, case_key
from torchrepro.model.run import Origin, Run
from torchrepro.report.bisect_page import render_bisection
from torchrepro.report.digest import AnsweredJob, digest_of_jobs
from torchrepro.report.html import render_html, render_page, templates_hash
from torchrepro.report.links import BISECTION, REPORT, SiteLinks, anchor
from torchrepro.report.model import Report, log_tail
from torchrepro.store.lookup import find_runs
from torchrepro.triage.result import Triage
from torchrepro.triage.triage import triage
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.text import first_line

# A comparison reads eight nights' results several times over, which a first call cannot afford for hundreds of nights.
_COMPARED = 14
_MAX_LOGS, _LOG_BYTES = 100, 4 * 2**20  # For each job.
_Blamed = dict[tuple[str, str], Attribution]  # By category and test.


class NightPages(Struct, frozen=True):
    """The pages that one night has in the site. `stamp` is a hash of all that they were made from."""

    stamp: str
    has_bisection: bool
    logs: dict[str, dict[int, tuple[str, str]]]  # By run and step: the step's name and its page.

    @property
    def files(self) -> list[str]:
        logs = (page for steps in self.logs.values() for _, page in steps.values())
        return [REPORT, BISECTION, *logs] if self.has_bisection else [REPORT, *logs]


class _Compared(Struct, frozen=True):
    stamp: str
    triage: Triage


def write_nights(history: History, folder: Path, notes: list[str]) -> dict[str, NightPages]:
    """Write the pages of each night, and return them by the night's id.

    A night with a job that cannot be read has no pages, as its report could look green.
    """
    blamed: dict[int, _Blamed] = defaultdict(dict)
    for row in history.grid.rows_that_failed():
        for place, found in history.culprits.of(row).items():
            blamed[place][row.category, case_key(row.id, row.variant)] = found
    shown = [[job for job in night.jobs if job.category in (BUILD, *history.grid.names)] for night in history.nights]
    readable = [place for place, jobs in enumerate(shown) if jobs and all(job.record for job in jobs)]
    while True:  # A page links to its neighbours, so a night that turns out to be unreadable changes theirs.
        ids = [None, *(history.nights[place].id for place in readable), None]
        pages = {}
        for at, place in enumerate(readable):
            night = _Night(history, folder, place, ids[at], ids[at + 2], blamed[place])
            try:
                pages[night.id] = night.written() or night.write()
            except TorchreproError as error:
                if night.is_writing:
                    raise
                notes.append(f"{history.nights[place].date} has no report. {first_line(error.cause)}")
        if len(pages) == len(readable):
            return pages
        readable = [place for place in readable if history.nights[place].id in pages]


@dataclass
class _Night:
    """The writer of one night's pages."""

    history: History
    folder: Path
    place: int
    older: str | None
    newer: str | None
    blamed: _Blamed
    is_writing: bool = False  # Once all has been read, an error comes from the output folder.
    id: str = field(init=False)
    jobs: list[IndexedJob] = field(init=False)
    stamp: str = field(init=False)

    def __post_init__(self) -> None:
        history, night = self.history, self.history.nights[self.place]
        self.id = night.id
        # The report has the runs that answer. Other red ones are here for their logs, to which the grid links.
        shown = [job for job in night.jobs if job.category in (BUILD, *history.grid.names)]
        self.jobs = [job for job in shown if self._is_reported(job) or job.is_red]
        self.stamp = digest_of(
            templates_hash(),
            history.context.options.words(),
            [self.older, self.newer],
            [[self._inputs(job), self._logs_changed(job), job.conclusion] for job in self.jobs],
            [job.run for job in self.jobs if self._is_reported(job)],
            [history.culprits.stamp(job.category, self.place) for job in self.jobs],
            sorted([*key, one.blame.commit, one.blame.is_proved, one.unchecked] for key, one in self.blamed.items()),
        )

    def _is_reported(self, job: IndexedJob) -> bool:
        return job is self.history.nights[self.place].answering[job.category]

    def _inputs(self, job: IndexedJob) -> str:
        """A hash of the job's records and of those of the night before, which its triage depends on."""
        before = self.history.nights[self.place - 1].jobs_of(job.category) if self.place else []
        return digest_of([[one.run, one.stamp] for one in (job, *before)])

    def _logs_changed(self, job: IndexedJob) -> list[int]:
        """When each folder of logs last changed, as `gc` takes the logs and leaves the record."""
        times = []
        for run in (job.record and job.record.merged_from) or [job.run]:
            with suppress(OSError):
                times.append((self.history.context.home.runs / run / "logs").stat().st_mtime_ns)
        return times

    def written(self) -> NightPages | None:
        """The pages that are in the folder, if they are current and all there."""
        pages, own = self.history.index.get("pages", self.id, NightPages), self.folder / NIGHTS / self.id
        if not pages or pages.stamp != self.stamp or any(job.conclusion == Conclusion.RUNNING for job in self.jobs):
            return None
        return pages if all(self.stamp.encode() in start_of(own / name) for name in pages.files) else None

    def write(self) -> NightPages:
        history = self.history
        history.context.progress.say(f"Writing the report of {history.nights[self.place].date}")
        runs = [self._open(job) for job in self.jobs]
        jobs = [
            AnsweredJob(run, self._triage(job, run), self._answers(run))
            for job, run in zip(self.jobs, runs, strict=True)
            if self._is_reported(job)
        ]
        report = Report([(job.run, job.triage) for job in jobs], digest=digest_of_jobs(history.context, jobs, None))
        findings = {
            anchor(job.run.record.category, answer.finding.test, answer.finding.variant): answer.finding_for(job.run)
            for job in jobs
            for answer in job.answers.values()
            if VERDICTS[answer.finding.verdict].is_answer or answer.finding.evidence
        }
        logs = {run.record.id: dict(_logs(run)) for run in runs}
        names = {run: {step: page for step, (_, page) in steps.items()} for run, steps in logs.items()}
        site = SiteLinks(self.id, self.stamp, self.older, self.newer, names, frozenset(list(findings)[:200]))
        page = render_html(report, site)
        self.is_writing = True
        for run in runs:
            for step, name in names[run.record.id].items():
                self._write(name, _log_page(run, step, _LOG_BYTES // max(len(names[run.record.id]), 4), site))
        if findings:
            self._write(BISECTION, render_bisection(jobs[-1].run, list(findings.values()), site, list(findings)))
        self._write(REPORT, page)
        pages = NightPages(self.stamp, bool(findings), logs)
        history.index.put("pages", self.id, pages)
        history.index.commit()
        return pages

    def _write(self, name: str, page: str) -> None:
        write_file(self.folder, f"{NIGHTS}/{self.id}/{name}", page.encode())

    def _open(self, job: IndexedJob) -> Run:
        context = self.history.context
        if job.is_missing and job.record:
            return Run(context.home.runs / job.run, job.record, Origin.OWN, is_missing=True)
        return find_runs(context, job.run, job.category)[0]

    def _triage(self, job: IndexedJob, run: Run) -> Triage | None:
        """Triage a job while its night is recent, and keep that. Without it, a report lists the failures unsorted."""
        if run.record.is_build or run.is_missing:
            return None
        index, stamp = self.history.index, self._inputs(job)
        kept = index.get("triage", job.key, _Compared)
        if self.place >= len(self.history.nights) - _COMPARED and not (kept and kept.stamp == stamp):
            try:
                kept = _Compared(stamp, triage(self.history.context.for_run(run), run, None, False))
            except TorchreproError as error:
                run.record.notes.append(f"This run is not compared with earlier ones. {first_line(error.cause)}")
                return None
            index.put("triage", job.key, kept)
        return kept.triage if kept and (kept.triage.run, kept.triage.conclusion) == (job.run, job.conclusion) else None

    def _answers(self, run: Run) -> dict[str, NightAnswer]:
        """Collect the answers that the grid shows for this night, whichever night's investigation found them."""
        culprits, category = self.history.culprits, run.record.category
        own = culprits.in_full(category, self.place)
        if run.record.is_build:  # The grid has no row for it.
            return own
        answers = {key: answer for key, answer in own.items() if Blame.of(answer.finding) is None}
        for (of, key), found in sorted(self.blamed.items(), key=lambda item: item[1].night):
            if of == category and (answer := culprits.in_full(category, found.night).get(key)):
                # A later night's proof covers this one, which lies between the commit and that night.
                answers[key] = answer if found.unchecked else replace(answer, checked_in=run.record.id)
        failed = {case.key for case in run.record.failures}
        is_listed_whole = len(failed) >= run.record.counts.failed
        return {key: answer for key, answer in answers.items() if key in failed or not is_listed_whole}


def _logs(run: Run) -> Iterator[tuple[int, tuple[str, str]]]:
    """Yield the index, the name and the log's page of each step in which something went wrong."""
    steps = [
        (index, step)
        for index, step in enumerate(run.record.steps)
        if (step.outcome not in ("passed", "empty", "retried") or step.counts.flaky) and run.has_log(index)
    ]
    for index, step in sorted(steps, key=lambda pair: pair[1].outcome == "passed")[:_MAX_LOGS]:
        yield index, (first_line(step.name), f"log-{run.record.id[-8:]}-{run.label(index)}.html")


def _log_page(run: Run, index: int, size: int, site: SiteLinks) -> str:
    is_cut = not run.is_own or run.log(index).stat().st_size > size
    step, text = run.record.steps[index], log_tail(run, index, size)
    return render_page("log.html", site, record=run.record, step=step, text=text, is_cut=is_cut)
