"""Update the state of a culprit's issue with what one night's runs show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from msgspec.structs import replace

from torchrepro.answers.checks import holds
from torchrepro.answers.stored import NightAnswer, day_of
from torchrepro.model.record import BUILD, case_key
from torchrepro.model.run import Run
from torchrepro.publish.issues.body import MAX_NAMED, TrackedCulprit, TrackedJob, mark_of
from torchrepro.report.bisect_markdown import portable
from torchrepro.report.digest import BlamedCommit, BrokenTest
from torchrepro.results.signature import headline
from torchrepro.results.status import filters_in, runs_as_much, statuses_in
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.context import Context

_MAX_NAME, _MAX_COMMAND = 500, 1000
# Under any other verdict an earlier break may still be there, as behind a skip or another error.
_WHOLE_CAUSES = ("culprit", "environment", "flaky")


@dataclass
class JobEvidence:
    """A full run of one job, and what it shows about the tests that an issue tracks."""

    context: Context
    run: Run
    answers: Mapping[str, NightAnswer]

    @property
    def name(self) -> str:
        record = self.run.record
        return " ".join(filter(None, [record.platform, record.suite, record.category]))

    def passed(self, failed_under: Mapping[str, str]) -> frozenset[str]:
        """Return the marks of the tests and files that passed. `failed_under` is a tracked job's `filters`."""
        narrowed = {
            mark for mark, keyword in self._filters.items() if not runs_as_much(keyword, failed_under.get(mark))
        }
        return self._passed - narrowed

    @cached_property
    def _filters(self) -> dict[str, str]:
        try:
            return {mark_of(file): mark_of(keyword) for file, keyword in filters_in(self.run).items()}
        except UsageError:  # Its results are lost, so nothing has passed either.
            return {}

    @cached_property
    def _passed(self) -> frozenset[str]:
        """The marks of all that passed, narrowed files too. A job that did not come to its end proves none."""
        record = self.run.record
        if record.is_build:  # One made from a wheel has compiled nothing.
            has_built = record.conclusion == Conclusion.SUCCESS and not record.image.wheel
            return frozenset([mark_of(BUILD)] if has_built else [])
        if record.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE):
            return frozenset()
        try:
            statuses = statuses_in(self.run, failed_in=self.run)
        except UsageError:  # A record from an artifact may have lost its results.
            return frozenset()
        return frozenset(mark_of(key) for key, status in statuses.items() if status == "passed")

    def follows(self, job: TrackedJob) -> bool:
        """Tell whether this run is news to the issue. An earlier run, or a run of an earlier commit, is not."""
        return self.run.record.id >= job.run and (self._descends_from(job) or self._was_rewritten(job))

    def _descends_from(self, job: TrackedJob) -> bool:
        return self.run.record.sha == job.sha or job.sha in self._ancestors

    def _was_rewritten(self, job: TrackedJob) -> bool:
        """Tell whether the last commit that the issue saw has gone from upstream's history."""
        context = self.context.for_run(self.run)
        key = ("on a branch", context.upstream, job.sha)
        return not (
            self._descends_from(job) or context.workspace.once(key, lambda: context.mirror.is_on_a_branch(job.sha))
        )

    @cached_property
    def _other_causes(self) -> dict[str, Sequence[str]]:
        """For the mark of each test whose whole failure this night has explained, the commit that broke it, if any."""
        findings = (answer.finding for answer in self.answers.values() if answer.checked_in == self.run.record.id)
        return {
            mark_of(case_key(finding.test, finding.variant)): finding.commits if finding.verdict == "culprit" else ()
            for finding in findings
            if finding.verdict in _WHOLE_CAUSES
        }

    @cached_property
    def _ancestors(self) -> set[str]:
        return set(self.context.for_run(self.run).mirror.ancestors(self.run.record.sha))

    def applied_to(self, commit: str, job: TrackedJob | None, broken: Sequence[BrokenTest]) -> TrackedJob | None:
        """Return the job's state with the `broken` tests added, less those that passed or have another cause."""
        record = self.run.record
        is_tracking = job is not None and job.is_failing
        if not (broken or is_tracking):
            return job
        if job and not self.follows(job):
            return job
        job = job or TrackedJob(run=record.id, sha=record.sha, failing=frozenset(), named=())
        url = record.workflow_run.url if record.workflow_run else ""
        if self._was_rewritten(job) and not (broken or holds(self.context.for_run(self.run), record.sha, commit)):
            return TrackedJob(run=record.id, sha=record.sha, url=url, failing=frozenset(), named=(), is_dropped=True)
        cleared = {mark for mark, commits in self._other_causes.items() if commit not in commits} & job.failing
        passed = self.passed(job.filters) | cleared
        if not broken and job.failing.isdisjoint(passed):
            return job
        keys = [test.answer.key for test in broken]
        marks = set(map(mark_of, keys))
        filters = {mark: keyword for mark, keyword in job.filters.items() if mark not in passed and mark not in marks}
        filters |= {mark: keyword for mark, keyword in self._filters.items() if mark in marks}
        named = tuple(dict.fromkeys([*job.named, *(key for key in keys if len(key) < _MAX_NAME)]))[:MAX_NAMED]
        shown = set(map(mark_of, named))
        job = replace(
            job,
            run=record.id,
            sha=record.sha,
            url=url,
            failing=(job.failing - passed) | marks,
            filters=filters,
            named=named,
            proved=job.proved | dict.fromkeys(marks & shown, date.fromisoformat(day_of(record.id))),
            cleared=(job.cleared | cleared) - marks,
            is_dropped=False,
        )
        if not broken:
            return job
        finding = broken[0].finding
        commands = [line for line in (finding.command, portable(finding.reproduce)) if 0 < len(line) < _MAX_COMMAND]
        message = finding.message if record.is_build else headline(finding.message)
        return replace(job, message=message, commands=tuple(commands))


def first_state(culprit: BlamedCommit) -> TrackedCulprit:
    """Make the state of a new issue, before any run is applied to it."""
    blame = culprit.blame
    state = TrackedCulprit(
        commit=blame.commit, subject=blame.subject[:300], pull_request=blame.pull_request_url, jobs={}
    )
    return replace(state, where=culprit.where)


def after_night(state: TrackedCulprit, night: Sequence[JobEvidence], culprit: BlamedCommit | None) -> TrackedCulprit:
    """Apply a night's runs to the state. Jobs that the night lacks, such as another platform's, stay as they are."""
    jobs = dict(state.jobs)
    for evidence in night:
        broken = [test for test in culprit.tests if test.run is evidence.run] if culprit else []
        if job := evidence.applied_to(state.commit, jobs.get(evidence.name), broken):
            jobs[evidence.name] = job
    return replace(state, jobs=jobs, further=tuple(culprit.further) if culprit and culprit.further else state.further)


def joined(state: TrackedCulprit, other: TrackedCulprit) -> TrackedCulprit:
    """Merge the states of two issues about one culprit. For each job, the later run wins."""
    jobs = sorted((*other.jobs.items(), *state.jobs.items()), key=lambda entry: entry[1].run)
    return replace(state, jobs=dict(jobs))
