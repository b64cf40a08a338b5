"""Turn a request into questions: which tests, how to run them, and between which ends."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from torchrepro.bisect.commit_range import MAX_COMMITS
from torchrepro.bisect.stored_images import End
from torchrepro.config.loader import Config
from torchrepro.images.stored import RecordedImage
from torchrepro.investigate.repro import check_all_found, chosen_cases, targets_in
from torchrepro.investigate.triage import HISTORY_DEPTH, tests_that_are
from torchrepro.investigate.trials import Target
from torchrepro.model.plan import CHECKOUT, Plan, Step
from torchrepro.model.provenance import Doubt
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import test_name
from torchrepro.options.investigation import BisectOptions, CaseOptions
from torchrepro.selection.tiers import categories_of
from torchrepro.store.history import baselines
from torchrepro.testing import replay
from torchrepro.testing.plan import Planner
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class Question:
    target: Target
    category: str
    bad: End
    good: End | None  # None: search backwards for one.
    inputs: dict[str, bytes] = field(default_factory=dict)


def _good_end(context: Context, options: BisectOptions) -> End | None:
    if options.good_image and not options.good:
        raise UsageError("--good-image needs --good.", "Say which commit the image is of.")
    return End(resolve(context, options.good), options.good_image) if options.good else None


def from_options(
    context: Context, options: BisectOptions, tests: Sequence[str], category: str | None
) -> list[Question]:
    if not (tests or options.command):
        raise UsageError("There is nothing to bisect.", "Add --test ID or --command CMD, or name a run.")
    if context.config.suite.has_layer:
        raise UsageError(
            "Only a run of this suite has the files to test with.", "Run `test` on the bad commit, and bisect that run."
        )
    if options.bad_image and not options.bad:
        raise UsageError("--bad-image needs --bad.", "Say which commit the image is of.")
    bad = End(resolve(context, options.bad) if options.bad else context.mirror.latest_source(), options.bad_image)
    good = _good_end(context, options)
    if good and (good.sha, good.ref) == (bad.sha, bad.ref):
        raise UsageError("--good and --bad are the same commit.", "The good one must be older.")
    questions = []
    for test in tests or ("",):
        own = category or _category_of(context.config, test)
        plan = Planner(context.config, context.config.category(own), context.options, "").tests(
            [test_name(test.partition("::")[0]) or "command"], (), {}
        )
        step = next(step for step in plan.steps if step.kind == "tests")
        target = (
            Target(options.command, _command_step(step, options.command)) if options.command else Target(test, step)
        )
        questions.append(Question(target, own, bad, good, plan.inputs))
    return questions


def _category_of(config: Config, test: str) -> str:
    """Of those that the file is in, one with a GPU if the case names that device."""
    suite = config.suite
    file, _, case = test.partition("::")
    names = categories_of(test_name(file), suite) or [next(iter(suite.categories))]
    with_gpu = [name for name in (*names, *suite.categories) if suite.categories[name].min_gpus]
    return with_gpu[0] if with_gpu and "cuda" in case.lower() else names[0]


def _command_step(step: Step, command: str) -> Step:
    argv = tuple(shlex.split(command))
    # In the checkout's root, `python -c` would import the source folder and not the installed torch.
    env = {**step.env, "PYTHONSAFEPATH": "1"} if {"-c", "-m"} & set(argv[1:2]) else step.env
    return replace(
        step, name="command", kind="command", argv=argv, env=env, workdir=CHECKOUT, test="", must_execute=False
    )


def from_runs(context: Context, runs: list[Run], options: BisectOptions, wanted: CaseOptions) -> list[Question]:
    chosen = [(run, _cases(context, run, wanted)) for run in runs if not run.record.is_build]
    check_all_found(wanted.test, runs, [case for _, cases in chosen for case in cases])
    return [question for run, cases in chosen if cases for question in _questions(context, run, cases, options)]


def _cases(context: Context, run: Run, wanted: CaseOptions) -> list[Case]:
    cases = chosen_cases(context, run, wanted)
    if wanted.test or not cases:
        return cases
    for case in cases:
        if case.disputed:
            context.progress.warn(f"Leaving out {case.id}, which --test takes. {first_line(case.message)}")
    cases = [case for case in cases if not case.disputed]
    old = tests_that_are(context, run, "still_failing")
    if old:
        context.progress.say(
            f"Leaving out {len(old):,} of {run.record.category} that failed before; --test takes them."
        )
    return [case for case in cases if case.key not in old]


def _questions(context: Context, run: Run, cases: list[Case], options: BisectOptions) -> Iterator[Question]:
    record = run.record
    if {Doubt.EDITED, Doubt.UNTRUSTED}.intersection(run.provenance.doubts()):
        raise UsageError(f"Run {record.id} is not of a plain commit.", "Use --good, --bad and --test.")
    if record.image.layer:  # No other image of the commit can stand in for it.
        if options.bad_image:
            raise UsageError(f"Only the image of run {record.id} has its suite's files.", "Leave out --bad-image.")
        RecordedImage(context, run).require()
    plan = _renamed_inputs(replay.recorded_plan(context, run), record.category)
    given = _good_end(context, options)
    passed = {} if given else _last_passes(context, run, {case.key for case in cases})
    for case, target in zip(
        cases, targets_in(run, replay.with_timeout(plan, context.options.timeout), cases), strict=True
    ):
        good = given or (End(passed[case.key].record.sha, run=passed[case.key]) if case.key in passed else None)
        yield Question(target, record.category, End(record.sha, options.bad_image, run), good, plan.inputs)


def _renamed_inputs(plan: Plan, category: str) -> Plan:
    """One record holds the inputs of every category."""

    def renamed(step: Step) -> Step:
        mounts = tuple(replace(m, file=f"{category}-{m.file}") if m.file else m for m in step.needs.mounts)
        return replace(step, needs=replace(step.needs, mounts=mounts))

    return Plan(tuple(map(renamed, plan.steps)), {f"{category}-{name}": text for name, text in plan.inputs.items()})


def _last_passes(context: Context, run: Run, keys: set[str]) -> dict[str, Run]:
    found: dict[str, Run] = {}
    ancestors = set(
        context.mirror.git(
            "rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", context.mirror.resolve(run.record.sha)
        ).split()
    )
    # Two nights can share a commit, and then only their images differ.
    for earlier in islice(baselines(context, run, with_own_commit=True), HISTORY_DEPTH * 2):
        if earlier.record.sha in ancestors:
            found = {
                case.key: earlier for case in earlier.results() if case.status == "passed" and case.key in keys
            } | found
        if len(found) == len(keys):
            break
    return found
