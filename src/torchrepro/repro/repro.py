"""Run a record's failures again, and say what kind of failure each is.

Each test is tried alone first. One that passes alone is run with its file, and if it fails only there, the earlier
tests that pollute it are searched for.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from torchrepro.model.plan import Plan
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.options.runs import ReproOptions
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.probe.trials import Target, Trial, read_trial, step_of
from torchrepro.repro.cases import targets_in
from torchrepro.repro.ordered import OrderedTrials
from torchrepro.repro.polluter import PolluterSearch, Pollution
from torchrepro.testing.replay import with_timeout
from torchrepro.testing.run import describe_set_up, prepare_replay
from torchrepro.testing.start import note_differences, start_record
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.context import Context

# Tries alone before a test that passed is believed. One that fails a third of the time gets through 2 times in 100.
TRIES_ALONE = 10

ReproVerdict = Literal["reproduced", "failing-differently", "flaky", "order-dependent", "not-reproduced", "not-run"]


class Tries(Struct, frozen=True):
    """How often a test ran in one scope, and how often it failed."""

    runs: int
    failures: int


class Reproduction(Struct, frozen=True, kw_only=True):
    """What `repro` says about one test. `repro --json` prints these."""

    test: str
    variant: str
    category: str
    verdict: ReproVerdict
    alone: Tries
    with_file: Tries
    message: str
    polluted_by: tuple[str, ...] = ()
    command: str = ""  # It runs them and then this test, and was seen to fail.
    note: str = ""  # Why there is no polluter, or no command.


@dataclass
class Attempts:
    """The trials of one test so far."""

    target: Target
    was_flaky: bool = False
    alone: list[Trial] = field(default_factory=list)
    with_file: list[Trial] = field(default_factory=list)
    file_steps: list[int] = field(default_factory=list)  # Where the record has each of `with_file`.
    pollution: Pollution = field(default_factory=Pollution)
    command: str = ""

    def is_as_expected(self, failure: Trial) -> bool:
        return self.target.expected in (None, failure.signature)

    def verdict(self) -> ReproVerdict:
        alone, with_file = _tries(self.alone), _tries(self.with_file)
        failed = [trial for trial in (*self.alone, *self.with_file) if trial.result == "failed"]
        if not failed:
            return "not-reproduced" if alone.runs or with_file.runs else "not-run"
        if not any(map(self.is_as_expected, failed)):
            return "failing-differently"
        deciding = alone if alone.failures else with_file
        if deciding.failures < deciding.runs or self.pollution.is_flaky:
            return "flaky"
        return "order-dependent" if alone.runs and not alone.failures else "reproduced"

    @property
    def note(self) -> str:
        """Why an order-dependent test has no polluter, or no command that shows it."""
        if self.pollution.polluters:
            return "" if self.command else "No plain command reproduced it. The record has the steps that do."
        is_unsearched = self.verdict() == "order-dependent" and not self.pollution.why_none
        return "The search for a polluter did not finish." if is_unsearched else self.pollution.why_none

    def summed_up(self, category: str) -> Reproduction:
        message = next((trial.message for trial in (*self.alone, *self.with_file) if trial.message), "")
        return Reproduction(
            test=self.target.id,
            variant=self.target.variant,
            category=category,
            verdict=self.verdict(),
            alone=_tries(self.alone),
            with_file=_tries(self.with_file),
            message=message,
            polluted_by=self.pollution.polluters,
            command=self.command,
            note=self.note,
        )


def _tries(trials: Sequence[Trial]) -> Tries:
    return Tries(sum(one.result != "absent" for one in trials), sum(one.result == "failed" for one in trials))


def reproduce(
    context: Context, run: Run, cases: Sequence[Case], options: ReproOptions
) -> tuple[Run, list[Reproduction]]:
    """Run these cases of a run again, on its image. Returns the new run, and a result for each case."""
    category = run.record.category
    plan, image = prepare_replay(context, run)
    plan = with_timeout(plan, context.options.timeout)
    recorder = start_record(context, category, plan, image, purpose="repro", filtered=True, replayed=run.record)
    note_differences(recorder, run.record)
    record, runner = recorder.record, ProbeRunner(recorder)
    tests = [
        Attempts(target, case.status == "flaky")
        for target, case in zip(targets_in(run, plan, cases), cases, strict=True)
    ]
    if context.options.dry_run:
        first = [step_of(context, item.target, item.target.narrowest_scope) for item in tests]
        for step in plan.steps if options.full else first:
            recorder.place(step)
        describe_set_up(recorder.run, plan)
        return recorder.run, []
    with recorder.recording():
        recorder.pin(plan.inputs)
        if recorder.lacks_gpus(plan.min_gpus):
            return recorder.run, []
        counting = [step for step in plan.steps if step.kind == "gpu-count"]
        for step in (*counting[:1], *(step for step in plan.steps if step.kind == "libraries")):
            runner.run_step(step)
        _gather(options, runner, plan, tests, is_edited=bool(context.options.src or context.options.project))
        _find_polluters(runner, tests)
        for step in counting[-1:]:
            runner.run_step(step)
        record.conclusion, record.reason = _conclusion(tests, options.full and bool(record.counts.failed))
    return recorder.run, [item.summed_up(category) for item in tests]


def _gather(options: ReproOptions, runner: ProbeRunner, plan: Plan, tests: list[Attempts], is_edited: bool) -> None:
    """Try each test alone, then with its file if it passed, and then alone again if that is needed to tell."""

    def try_alone(item: Attempts, total: int) -> None:
        while item.target.can_run_alone and len(item.alone) < total:
            item.alone += runner.run(Probe(Check(item.target, "alone"))).trials
            if item.alone[-1].result == "absent":
                return

    for item in [] if options.full else tests:
        try_alone(item, options.repeat or (TRIES_ALONE if item.was_flaky else 1))
    by_step = defaultdict(list)
    for item in tests:
        if options.full or not _tries(item.alone).failures:
            by_step[item.target.step.name].append(item)
    for step in plan.steps:
        for _ in range(options.repeat or 1):
            if items := by_step.get(step.name):
                _try_with_file(runner, items)
            elif options.full and step.kind in ("tests", "command"):
                runner.run_step(step)
    for item in [] if options.full or options.repeat else tests:
        # One pass alone does not tell an order-dependent test, or a fixed one, from a flaky one.
        is_fixed_by_edits = is_edited and not _tries(item.with_file).failures
        if _tries(item.alone) == Tries(1, 0) and item.target.expected is not None and not is_fixed_by_edits:
            try_alone(item, TRIES_ALONE)


def _try_with_file(runner: ProbeRunner, items: Sequence[Attempts]) -> None:
    """Run a recorded command once, which serves all of its tests."""
    finished = runner.run(Probe(Check(items[0].target, "file"))).step
    trials = [read_trial(runner.as_read_in(finished, item.target), finished.record, finished.results) for item in items]
    for item, trial in zip(items, trials, strict=True):
        item.with_file.append(trial)
        item.file_steps.append(finished.index)


def _find_polluters(runner: ProbeRunner, tests: list[Attempts]) -> None:
    say = runner.recorder.context.progress.say
    for item in tests:
        if item.verdict() != "order-dependent":
            continue
        failures = zip(item.with_file, item.file_steps, strict=True)
        failure, step = next(pair for pair in failures if pair[0].result == "failed" and item.is_as_expected(pair[0]))
        say(f"Looking for the earlier tests that make {item.target.id} fail.")
        ordered = OrderedTrials(runner, item.target, step)
        known = dict.fromkeys(other.pollution.polluters for other in tests if other.pollution.polluters)
        search = PolluterSearch(ordered.after, failure.signature, say)
        item.pollution = search.find(ordered.earlier, known)
        if item.pollution.polluters:
            say("Checking that a plain command shows it.")
            item.command = ordered.plain_command(item.pollution.polluters, failure.signature)


def _conclusion(tests: list[Attempts], others_failed: bool) -> tuple[Conclusion, str]:
    verdicts = [item.verdict() for item in tests]
    if others_failed or set(verdicts) - {"not-reproduced", "not-run"}:
        return Conclusion.FAILURE, "Tests failed again."
    if "not-run" in verdicts:
        return Conclusion.SKIPPED, "Some tests were skipped or not found."
    return Conclusion.RUNNING, ""  # Left to the steps, which must prove a success.
