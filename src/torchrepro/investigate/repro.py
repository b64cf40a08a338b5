"""Run a record's failures again, and say what kind of failure each is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from torchrepro.investigate.triage import tests_that_are
from torchrepro.investigate.trials import Target, Trial, Trials, target_of
from torchrepro.model.plan import Plan
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.options.investigation import CaseOptions, ReproOptions
from torchrepro.testing.replay import with_timeout
from torchrepro.testing.run import describe_set_up, prepare_replay
from torchrepro.testing.start import note_differences, start_record
from torchrepro.util.errors import Conclusion, UsageError, suggest
from torchrepro.workspace.context import Context

# Tries alone before a test that passed is believed. One that fails a third of the time gets through 2 times in 100.
DOUBT = 10

ReproVerdict = Literal["reproduced", "failing-differently", "flaky", "order-dependent", "not-reproduced", "not-run"]


class Tries(Struct, frozen=True):
    runs: int
    failures: int


class Reproduction(Struct, frozen=True, kw_only=True):
    test: str
    variant: str
    category: str
    verdict: ReproVerdict
    alone: Tries
    with_file: Tries
    message: str


@dataclass
class Attempts:
    target: Target
    was_flaky: bool = False
    alone: list[Trial] = field(default_factory=list)
    with_file: list[Trial] = field(default_factory=list)

    def verdict(self) -> ReproVerdict:
        alone, with_file = _tries(self.alone), _tries(self.with_file)
        failed = [trial for trial in (*self.alone, *self.with_file) if trial.result == "failed"]
        if not failed:
            return "not-reproduced" if alone.runs or with_file.runs else "not-run"
        if self.target.expected is not None and all(trial.signature != self.target.expected for trial in failed):
            return "failing-differently"
        deciding = alone if alone.failures else with_file
        if deciding.failures < deciding.runs:
            return "flaky"
        return "order-dependent" if alone.runs and not alone.failures else "reproduced"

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
        )


def _tries(trials: Sequence[Trial]) -> Tries:
    return Tries(sum(t.result != "absent" for t in trials), sum(t.result == "failed" for t in trials))


def chosen_cases(context: Context, run: Run, options: CaseOptions) -> list[Case]:
    """The failures, or what --test names; with --flaky, the newly flaky tests too."""
    record = run.record
    if options.test:
        named = [
            c
            for c in run.results()
            if c.id in options.test or (c.status == "failed" and c.id.partition("::")[0] in options.test)
        ]
        troubled = {case.id for case in named if case.status in ("failed", "flaky")}
        cases = [case for case in named if case.status in ("failed", "flaky") or case.id not in troubled]
        steps = {step.file: index for index, step in enumerate(record.steps) if step.kind == "tests"}
        # A case may be new in --src, or have been lost in a crash.
        unseen = [test for test in options.test if not any(case.id.startswith(test) for case in cases)]
        cases += [
            Case(test, "skipped", (), steps[file]) for test in unseen if (file := test.partition("::")[0]) in steps
        ]
        return [case for case in cases if 0 <= case.step < len(record.steps)]
    cases = run.listed("failed")
    if options.flaky and record.flaky:
        wanted = tests_that_are(context, run, "newly_flaky", "possibly_order_dependent")
        cases += [case for case in run.listed("flaky") if case.key in wanted]
    return cases


def check_all_found(tests: Sequence[str], runs: Sequence[Run], cases: Sequence[Case]) -> None:
    for test in tests:
        if not any(case.id.startswith(test) for case in cases):
            files = {step.file for run in runs for step in run.record.steps if step.test}
            file = test.partition("::")[0]
            raise UsageError(f"That run did not run {file}.", suggest(file, files))


def targets_in(run: Run, plan: Plan, cases: Sequence[Case]) -> list[Target]:
    """On the plan's steps, which are checked and name the image that this host has."""
    return [target_of(case, plan.steps[case.step], run.record.steps[case.step].outcome) for case in cases]


def reproduce(
    context: Context, run: Run, cases: Sequence[Case], options: ReproOptions
) -> tuple[Run, list[Reproduction]]:
    category = run.record.category
    plan, image = prepare_replay(context, run)
    plan = with_timeout(plan, context.options.timeout)
    recorder = start_record(context, category, plan, image, purpose="repro", filtered=True, replayed=run.record)
    note_differences(recorder, run.record)
    record, trials = recorder.record, Trials(recorder)
    evidence = [
        Attempts(target, case.status == "flaky")
        for target, case in zip(targets_in(run, plan, cases), cases, strict=True)
    ]
    if context.options.dry_run:
        first = [trials.step_alone(e.target) if e.target.can_run_alone else e.target.step for e in evidence]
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
            trials.check(step)
        _gather(options, trials, plan, evidence, is_edited=context.options.src is not None)
        for step in counting[-1:]:
            trials.check(step)
        record.conclusion, record.reason = _conclusion(evidence, options.full and bool(record.counts.failed))
    return recorder.run, [item.summed_up(category) for item in evidence]


def _gather(options: ReproOptions, trials: Trials, plan: Plan, evidence: list[Attempts], is_edited: bool) -> None:
    def try_alone(item: Attempts, total: int) -> None:
        while item.target.can_run_alone and len(item.alone) < total:
            item.alone.append(trials.alone(item.target))
            if item.alone[-1].result == "absent":
                return

    for item in [] if options.full else evidence:
        try_alone(item, options.repeat or (DOUBT if item.was_flaky else 1))
    by_step = defaultdict(list)
    for item in evidence:
        if options.full or not _tries(item.alone).failures:
            by_step[item.target.step.name].append(item)
    for step in plan.steps:
        for _ in range(options.repeat or 1):
            if items := by_step.get(step.name):
                for item, trial in zip(items, trials.with_file([item.target for item in items]), strict=True):
                    item.with_file.append(trial)
            elif options.full and step.kind == "tests":
                trials.check(step)
    for item in [] if options.full or options.repeat else evidence:
        # One pass alone does not tell an order-dependent test, or a cured one, from a flaky one.
        is_cured_by_edits = is_edited and not _tries(item.with_file).failures
        if _tries(item.alone) == Tries(1, 0) and item.target.expected is not None and not is_cured_by_edits:
            try_alone(item, DOUBT)


def _conclusion(evidence: list[Attempts], others_failed: bool) -> tuple[Conclusion, str]:
    verdicts = [item.verdict() for item in evidence]
    if others_failed or set(verdicts) - {"not-reproduced", "not-run"}:
        return Conclusion.FAILURE, "Tests failed again."
    if "not-run" in verdicts:
        return Conclusion.SKIPPED, "Some tests were skipped or not found."
    return Conclusion.RUNNING, ""  # Left to the steps, which must prove a success.
