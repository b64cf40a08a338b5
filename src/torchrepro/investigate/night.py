"""Investigate a night: triage its jobs, and bisect what is open within one budget."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torchrepro.answers.stored import check_pushable
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import BisectBudget
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.driver import BisectResult, budget_of, conclusion_of, failure_searches, start_bisect_record
from torchrepro.bisect.questions import Question, check_plain, context_for
from torchrepro.investigate.backlog import Backlog
from torchrepro.investigate.broken_build import investigate_build
from torchrepro.investigate.kept_images import keep_images
from torchrepro.investigate.schedule import OpenTest, Schedule
from torchrepro.model.progress import job_title
from torchrepro.model.record import BUILD
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions
from torchrepro.triage.broken_build import is_broken_build
from torchrepro.triage.result import Triage
from torchrepro.triage.triage import triage_runs
from torchrepro.upkeep.holds import release
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

UNCHECKED = "An earlier answer has not been checked against this night."


@dataclass
class NightResult:
    """What an investigation did."""

    jobs: list[Backlog] = field(default_factory=list)  # One for each job that had failures.
    bisections: list[BisectResult] = field(default_factory=list)  # One for each platform that had work.

    @property
    def is_cancelled(self) -> bool:
        return any(done.run.record.conclusion == Conclusion.CANCELLED for done in self.bisections)


def investigate(context: Context, runs: Sequence[Run], options: BisectOptions) -> NightResult:
    """Investigate the runs, one platform and suite after another. They all share the time and the compiles."""
    platforms = defaultdict(list)
    for run in runs:
        platforms[run.record.platform, run.record.suite].append(run)
    contexts = [context_for(context, own) for own in platforms.values()]
    budgets = [budget_of(own, options) for own in contexts]
    for own, jobs in zip(contexts, platforms.values(), strict=True):
        for run in filter(_has_failures, jobs):
            check_plain(run)
            if context.options.push:
                check_pushable(own, run)
    result = NightResult()
    for own, jobs, budget in zip(contexts, platforms.values(), budgets, strict=True):
        spent = sum(done.budget.compiles for done in result.bisections)
        budget.max_compiles = max(budget.max_compiles - spent, 0)
        _Platform(own, options, budget, result).investigate([run for run in jobs if _has_failures(run)])
        for run in jobs:
            keep_images(own, run, (one for job in result.jobs if job.run is run for one in job.answers.values()))
        if result.is_cancelled:
            break
    return result


def _has_failures(run: Run) -> bool:
    return is_broken_build(run.record) if run.record.is_build else bool(run.record.counts.failed)


@dataclass
class _Platform:
    """The investigation of the jobs of one platform and suite, which share their images."""

    asked: Context  # With the options as the user gave them.
    options: BisectOptions
    budget: BisectBudget
    result: NightResult
    jobs: list[Backlog] = field(default_factory=list)
    _compiles_at_push: int | None = None

    def investigate(self, runs: list[Run]) -> None:
        # The builds of a search are not pushed, and do not become the `last` run.
        context = replace(self.asked.using(replace(self.asked.options, push=False)), purpose="bisect")
        hold = "investigate-" + digest_of(context.config.name, context.config.other_suite)
        for run, triage in triage_runs(context, runs, None, None) if runs else ():
            assert triage
            context.progress.say(_summary(triage))
            self.jobs.append(
                Backlog(context, run, triage, {}) if run.record.is_build else Backlog.of(context, run, triage)
            )
        self.result.jobs += self.jobs
        causes = []
        for job in self.jobs:
            if job.run.record.is_build:
                self.result.bisections += investigate_build(job, self.options, self.budget)
            else:
                causes += [(job, cause) for cause in job.causes(self.options)]
        release(context.home, hold)  # Let gc have the last search's images. Tonight's holds those it needs.
        if causes and not self.result.is_cancelled:
            self._bisect(context, hold, sorted(causes, key=_urgency))
        for job in self.jobs:
            job.save()
        if not self.result.is_cancelled:
            self._push()

    def _push(self) -> None:
        if self.asked.options.push:
            for job in self.jobs:
                job.push()

    def _checkpoint(self) -> None:
        """Push the answers so far, if a compile has shown that the work is slow, or a good part has changed."""
        if self.budget.compiles != self._compiles_at_push or any(
            job.is_worth_a_push for job in self.jobs if job.answers
        ):
            self._compiles_at_push = self.budget.compiles
            self._push()

    def _bisect(self, context: Context, hold: str, asked: list[tuple[Backlog, dict[str, Question]]]) -> None:
        questions = [question for _, cause in asked for question in cause.values()]
        recorder = start_bisect_record(context, questions)
        bisection = Bisection(recorder, StoredImages(context, hold, lists_tags=False), self.budget)
        searches = iter(failure_searches(bisection, questions, self.options))
        causes = []
        for job, cause in asked:
            tests: list[OpenTest] = []  # Each test keeps this same list as its cause.
            for key in cause:
                tests.append(OpenTest(job, key, next(searches), tests))
            causes.append(tests)
        outcome = BisectResult(recorder.run, self.budget)
        self.result.bisections.append(outcome)
        with recorder.recording():
            Schedule(bisection, causes, self._checkpoint).run()
            answers = [(test.job.run, test.job.answers[test.key]) for cause in causes for test in cause]
            outcome.findings = [answer.finding for run, answer in answers if not answer.is_unchecked(run)]
            recorder.record.conclusion, recorder.record.reason = conclusion_of(outcome.findings)
            if len(outcome.findings) < len(answers):
                recorder.record.conclusion, recorder.record.reason = Conclusion.SKIPPED, UNCHECKED
            may_go_on = supply_of(context).compiles and any(answer.finding.unfinished for _, answer in answers)
            if not may_go_on:
                release(context.home, hold)


def _urgency(cause: tuple[Backlog, dict[str, Question]]) -> tuple[bool, bool, int]:
    """Rank a cause: first those with a good end, which need not build one, then unfinished ones, then large ones."""
    job, questions = cause
    key, lead = next(iter(questions.items()))
    return lead.good is None, not job.answers[key].finding.unfinished, -len(questions)


def _summary(triage: Triage) -> str:
    if triage.category == BUILD:
        return f"{job_title(triage.platform, triage.category, triage.sha)}: the build failed."
    new, old = triage.totals["new"], triage.totals["still_failing"]
    counts = f"{plural(new, 'new failure')} and {old:,} still failing, with {plural(len(triage.causes), 'cause')}"
    return f"{job_title(triage.platform, triage.category, triage.sha)}: {counts}."
