"""Answer each question: first all that needs no compile, for every test, and then the rest."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.bug_report import environment_of, plain_command
from torchrepro.bisect.commits.builder import BisectBudget, OutOfTime
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.metric.search import MetricSearch
from torchrepro.bisect.questions import Question
from torchrepro.bisect.repositories.inside import go_inside
from torchrepro.bisect.repositories.whose import WhoseSearch, with_moves
from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.plan import Plan
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import ImageIdentity, case_key
from torchrepro.model.run import Run
from torchrepro.model.testid import is_case
from torchrepro.options.runs import BisectOptions
from torchrepro.results.status import Result, results_in
from torchrepro.runner.recorder import Recorder
from torchrepro.search.posterior import Tally
from torchrepro.testing.start import note_differences, start_record
from torchrepro.triage.timeline import Timeline
from torchrepro.upkeep.holds import release
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.context import Context

_OUT_OF_BUDGET = "The budget ran out. The same command goes on from here."
_NO_COMPILES = "The budget ran out: going further takes a compile, and --max-compiles allows none."
_TRIES_IN_A_PROCESS = 3  # Of run_test.py. They share their state, so they count as one.


@dataclass
class BisectResult:
    run: Run
    budget: BisectBudget
    findings: list[Finding] = field(default_factory=list)


def _tally(result: Result) -> Tally:
    """Count a recorded result as runs of a search."""
    if result.status == "failed":
        return Tally(bad=max(len(result.attempts) // _TRIES_IN_A_PROCESS, 1))
    if result.status == "flaky":
        return Tally(bad=1, good=1)
    return Tally() if result.status == "skipped" else Tally(good=1)


def recorded_tallies(context: Context, run: Run, keys: Collection[str]) -> dict[str, tuple[Tally, Tally]]:
    """Count each test's results before its break and after it. The nights in a row on which it failed come after."""
    before: dict[str, Tally] = defaultdict(Tally)
    after: dict[str, Tally] = defaultdict(Tally)
    for key, result in results_in(run, keys, failed_in=run).items():
        after[key] += _tally(result)
    for _, results in Timeline.before(context, run).follow(keys):
        for key, result in results.items():
            is_after = result.status == "failed" and not before[key].runs
            (after if is_after else before)[key] += _tally(result)
    return {key: (before[key], after[key]) for key in keys}


def failure_searches(
    bisection: Bisection, questions: Sequence[Question], options: BisectOptions
) -> list[FailureSearch]:
    """Make a search for each question, with what the records say of how steadily its test fails."""
    keys = [case_key(question.target.id, question.target.variant) for question in questions]
    runs = {question.bad.run.record.id: question.bad.run for question in questions if question.bad.run}
    recorded = {name: recorded_tallies(bisection.context, run, set(keys)) for name, run in runs.items()}
    searches = [
        (WhoseSearch if question.project else FailureSearch)(bisection, question, options) for question in questions
    ]
    for search, key in zip(searches, keys, strict=True):
        question, run = search.question, search.question.bad.run
        bisection.riders.add(question.target, question.bad, question.inputs, partial(_is_open, search))
        # The records are of the test without --env, and a case that passed there may still have hung at exit.
        if run and not bisection.context.options.env and (question.target.expected or not is_case(question.target.id)):
            search.recorded = recorded[run.record.id][key]
    return searches


def _is_open(search: FailureSearch) -> bool:
    return search.answer is None


def _plan(questions: Sequence[Question]) -> Plan:
    return Plan(tuple(question.target.step for question in questions))


def start_bisect_record(context: Context, questions: Sequence[Question]) -> Recorder:
    bad = questions[0].bad
    replayed = bad.run.record if bad.run else None
    identity = replayed.image if replayed else ImageIdentity(ref=bad.ref or "")
    image_under_test = ImageUnderTest(identity, bad.sha, provenance=Provenance(image_supplied=True))
    recorder = start_record(
        context, "bisect", _plan(questions), image_under_test, purpose="bisect", filtered=True, replayed=replayed
    )
    if replayed:
        note_differences(recorder, replayed)
    return recorder


def budget_of(context: Context, options: BisectOptions) -> BisectBudget:
    """Make the budget that the options allow. Its time starts at this call."""
    max_compiles = inf if options.max_compiles is None else options.max_compiles
    deadline = time.monotonic() + options.max_time if options.max_time else inf
    return BisectBudget(max_compiles if supply_of(context).compiles else 0, deadline, options.native_arch)


def finding_with_context(search: FailureSearch | MetricSearch, options: BisectOptions) -> Finding:
    """Return a search's finding, with the plain command and the environment that a bug report needs."""
    finding, question, env = search.finding(), search.question, search.bisection.context.options.env
    finding.command = plain_command(question.target, finding.scope, env, bool(options.script))
    finding.environment = environment_of(search.bisection, question)
    finding.notes = [*finding.notes, *search.bisection.context.patch_notes]
    return finding


def bisect(
    context: Context,
    questions: Sequence[Question],
    options: BisectOptions,
    search_of: Callable[[Bisection, Question], FailureSearch] | None = None,
) -> BisectResult:
    """Search for the answers, in a run with a record of its own. `search_of` is for ends that are not commits."""
    recorder, budget = start_bisect_record(context, questions), budget_of(context, options)
    name = "bisect-" + digest_of([(q.target.id, q.bad.sha, q.good and q.good.sha) for q in questions])
    bisection = Bisection(recorder, StoredImages(context, name), budget)
    outcome = BisectResult(recorder.run, budget)
    searches: Sequence[FailureSearch | MetricSearch]
    if search_of:
        searches = [search_of(bisection, question) for question in questions]
    elif options.metric:
        searches = [MetricSearch(bisection, question, options) for question in questions]
    else:
        searches = failure_searches(bisection, questions, options)
    for question in () if search_of else questions:  # A wrong range is the user's error, and leaves no record.
        bisection.commit_range(question.good or question.bad, question.bad)
        for end in filter(None, (question.good, question.bad)):
            context.patches.tree(end.sha)
    with recorder.recording():
        if recorder.lacks_gpus(_plan(questions).min_gpus):
            return outcome
        for question in questions:
            recorder.pin(question.inputs)
        try:
            for search in searches:
                search.start()
            for search in searches:
                search.finish()
            for search in searches:
                if isinstance(search, FailureSearch):
                    for side in with_moves(search):
                        go_inside(side)
        except OutOfTime:
            pass
        outcome.findings = [finding_with_context(search, options) for search in searches]
        _conclude(outcome, context, name)
    return outcome


def _conclude(outcome: BisectResult, context: Context, hold: str) -> None:
    """Say why any finding is unfinished, and let `gc` have the images unless the same command can go on."""
    budget, record = outcome.budget, outcome.run.record
    unfinished = [finding for finding in outcome.findings if finding.unfinished]
    cannot_compile = not (supply_of(context).compiles or budget.ran_out)
    budget.ran_out |= bool(unfinished) and not (cannot_compile or budget.allows_compile())
    can_go_on = budget.max_compiles > 0 or time.monotonic() >= budget.deadline
    for finding in unfinished:
        if cannot_compile:
            finding.notes.append(supply_of(context).why_no_compile)
        elif budget.ran_out:
            finding.notes.append(_OUT_OF_BUDGET if can_go_on else _NO_COMPILES)
    if cannot_compile or not unfinished:
        release(context.home, hold)
    record.conclusion, record.reason = conclusion_of(outcome.findings)


def conclusion_of(findings: Sequence[Finding]) -> tuple[Conclusion, str]:
    """Conclude a bisection's record: it succeeds if every test has an answer, whatever that is."""
    if not all(VERDICTS[finding.verdict].is_answer for finding in findings):
        return Conclusion.SKIPPED, "A test has no answer."
    return Conclusion.SUCCESS, "Every test has an answer."
