"""Investigate a night that did not compile.

Its search is short, so each night makes its own, and no answer is carried over from the night before.
"""

from collections.abc import Iterator

from torchrepro.answers.stored import NightAnswer, load_answers
from torchrepro.bisect.builds.request import bisect_build, question_of, unsearched
from torchrepro.bisect.commits.builder import BisectBudget
from torchrepro.bisect.driver import BisectResult
from torchrepro.investigate.backlog import Backlog
from torchrepro.model.record import BUILD
from torchrepro.options.runs import BisectOptions
from torchrepro.triage.broken_build import BuildStreak
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line


def investigate_build(job: Backlog, options: BisectOptions, budget: BisectBudget) -> Iterator[BisectResult]:
    """Give the job of a failed build its answer, and yield the bisection if that took one."""
    context, run = job.context, job.run
    stored = load_answers(context, run)
    job.answers.update({answer.key: answer for answer in stored.answers} if stored else {})
    if not job.is_in_share(BUILD) or (BUILD in job.answers and not job.answers[BUILD].is_open(run)):
        return
    try:
        question = question_of(context, run, options)
    except UsageError as refusal:
        context.progress.warn(f"The build is left out. {refusal.cause}")
        return
    since = BuildStreak.of(context, run).first.record.id
    job.answers.setdefault(BUILD, NightAnswer(finding=unsearched(question), since=since))
    job.leave_open([BUILD], "The search was interrupted.")
    job.save()
    outcome = bisect_build(context, question, budget)
    for finding in outcome.findings:
        job.learn(BUILD, finding)
    if outcome.findings:
        job.leave_open([BUILD], "The budget ran out. The next investigation goes on with it.")
    else:
        job.leave_open([BUILD], f"The search ended early. {first_line(outcome.run.record.reason)}")
    yield outcome
