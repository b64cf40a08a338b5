"""Add what `bisect` found to the answers of the run that failed, where `report`, `history` and `investigate` look."""

from collections import defaultdict
from collections.abc import Sequence

from torchrepro.answers.checks import renewed, says_less
from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import Blame, JobAnswers, NightAnswer, load_answers, save_answers
from torchrepro.answers.streaks import streaks_of
from torchrepro.bisect.questions import Question
from torchrepro.model.listing import Rank
from torchrepro.model.record import case_key, now
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions
from torchrepro.results.signature import shows_failure
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.workspace.context import Context


def keep_answers(
    context: Context, questions: Sequence[Question], findings: Sequence[Finding], options: BisectOptions
) -> None:
    """Store the findings as answers, if the search asked what `investigate` would: why did this test fail there?"""
    if options.metric or options.find_fix or options.command or options.script or options.bad_image:
        return
    runs: dict[str, Run] = {}
    found: dict[str, dict[str, Finding]] = defaultdict(dict)
    for question, finding in zip(questions, findings, strict=False):  # A cancelled search has no findings.
        is_usual_range = question.bad.run and not (options.good or options.good_image or options.project_good)
        # Any other verdict depends on the good end that was chosen.
        if not (Blame.of(finding) or (is_usual_range and not finding.unfinished)):
            continue
        for run in [question.bad.run] if question.bad.run else _runs_that_failed_so(context, question, finding):
            if set(context.options.env) <= set(run.record.extra_env):
                runs[run.record.id] = run
                found[run.record.id][case_key(finding.test, finding.variant)] = finding
    for run in runs.values():
        _add(context, run, found[run.record.id])


def _runs_that_failed_so(context: Context, question: Question, finding: Finding) -> list[Run]:
    """Find this host's runs of the bad commit in which the test had the error that was searched for."""
    store, key = RunStore(context), case_key(finding.test, finding.variant)
    listings = store.on_this_host(Query.of_job(context.config, question.category))
    groups = in_groups(run for run in listings if run.sha == question.bad.sha and run.rank != Rank.PARTIAL)
    return [
        run
        for group in groups
        for run in store.open_jobs(group)
        if any(case.key == key and shows_failure(finding.message, case) for case in run.listed("failed"))
    ]


def _add(context: Context, run: Run, findings: dict[str, Finding]) -> None:
    stored, streaks = load_answers(context, run), streaks_of(context, run)
    answers = {answer.key: answer for answer in stored.answers} if stored else {}
    for key in findings.keys() & streaks.keys():
        finding, streak = findings[key], streaks[key]
        unsearched = Finding(test=finding.test, variant=finding.variant, verdict="inconclusive", bad=finding.bad)
        known = streak.answer or NightAnswer(finding=unsearched, since=streak.first.record.id)
        is_weaker = not known.is_unchecked(run) and _firmness(finding) < _firmness(known.finding)
        if not (is_weaker or says_less(context, run, finding, known)):
            answers[key] = renewed(context, run, finding, known)
    if answers:
        save_answers(context, run, JobAnswers(run=run.record.id, updated=now(), answers=list(answers.values())))


def _firmness(finding: Finding) -> int:
    """Rank a finding: a proved culprit beats a suspect, which beats any other verdict, a range too."""
    blame = Blame.of(finding)
    if blame is None:
        return 0
    return 2 if blame.is_proved else 1
