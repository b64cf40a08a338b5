"""Turn a request into questions: which tests, how to run them, and between which ends."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from msgspec.structs import replace

from torchrepro.bisect.commits.commit_range import MAX_COMMITS
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.ends import good_end, named_ends
from torchrepro.config.loader import Config
from torchrepro.images.stored import RecordedImage
from torchrepro.model.plan import Plan, Step
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import CHECK, Case
from torchrepro.model.run import Run
from torchrepro.model.testid import TestId
from torchrepro.model.variables import by_name
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.probe.checks import check_of
from torchrepro.probe.trials import Target
from torchrepro.repro.cases import check_all_found, chosen_cases, targets_in, with_ids
from torchrepro.results.signature import can_search_between, is_unexpected_success
from torchrepro.results.status import Result
from torchrepro.selection.tiers import categories_of
from torchrepro.store.lookup import find_runs
from torchrepro.testing import replay
from torchrepro.testing.plan import Planner
from torchrepro.triage.timeline import HISTORY_DEPTH, Timeline
from torchrepro.triage.triage import tests_that_are
from torchrepro.upstream.repository import Repository
from torchrepro.upstream.testsearch import find_test
from torchrepro.upstream.testsource import SourceTree
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.agreement import accelerator_named, choose_accelerator
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus
from torchrepro.workspace.project import Project, commit_in, recorded_project
from torchrepro.workspace.reproduce import line_of
from torchrepro.workspace.secrets import given_secrets


@dataclass(frozen=True)
class ProjectEnds:
    """The commits of a project at the good end and at the bad one."""

    repository: Repository
    good: str
    bad: str

    @property
    def has_moved(self) -> bool:
        return self.good != self.bad


@dataclass(frozen=True)
class Question:
    """One test or check, and the ends between which to search for its change."""

    target: Target
    category: str
    bad: End
    good: End | None  # With None, the search looks back for one.
    inputs: dict[str, bytes] = field(default_factory=dict)  # The files that its step mounts.
    likely: frozenset[str] = frozenset()  # The commits that an earlier search pointed to. They only guide.
    project: ProjectEnds | None = None


def project_ends(project: Project, good: str | None, options: BisectOptions) -> ProjectEnds:
    """Look up the good end of a project. With none, the project is held still."""
    repository, bad = project.repository, project.commit
    ends = ProjectEnds(repository, repository.resolve(good) if good else bad, bad)
    is_named = options.project_good and ends.has_moved and not repository.is_edits(ends.good)
    if is_named and repository.has_in_history(ends.good, bad):
        raise UsageError("The project's ends look swapped.", "--project-good must be the older commit.")
    return ends


def check_request(run: str | None, wanted: CaseOptions, options: BisectOptions) -> None:
    """Refuse options that contradict each other."""
    ways = {"--test": wanted.test, "--command": options.command, "--script": options.script}
    given = [flag for flag, value in ways.items() if value]
    if len(given) > 1:
        raise UsageError(f"{given[0]} and {given[1]} both say what to run.", "Leave out one of them.")
    has_check = options.command or options.script
    if options.files.file and not has_check:
        raise UsageError("--file brings files for a check of your own.", "Add --script FILE or --command CMD.")
    if run and (options.bad or has_check):
        raise UsageError(
            "A run gives the bad commit and the tests.", "Leave out the run, or --bad, --command and --script."
        )


def choose(
    context: Context, run: str | None, category: str | None, wanted: CaseOptions, options: BisectOptions
) -> tuple[Context, list[Question]]:
    """Make the questions that a command line asks. Returns the context in which to answer them, and the questions."""
    check_request(run, wanted, options)
    has_check = options.command or options.script
    if not run and (options.bad or options.good or has_check):
        if flags := [flag for flag in options.given() if flag.startswith("--project")]:
            raise UsageError(f"{flags[0]} applies to --project.", "Add --project DIR-OR-URL, or leave it out.")
        check = check_of(context, options)
        context = check.with_its_packages(context) if check else context
        asked = from_options(context, options, wanted.test, category)
    else:
        runs = find_runs(context, run, category)
        context = context_for(context, runs)
        asked = from_runs(context, runs, options, with_ids(wanted, runs))
    return context, keyed(context, asked)


def keyed(context: Context, asked: Sequence[Question]) -> list[Question]:
    return [_keyed_by(question, given_secrets(context, "tests")) for question in asked]


def context_for(context: Context, runs: Sequence[Run]) -> Context:
    """Make the context for bisecting these runs. Their --env counts as given, as every printed command needs it."""
    context = reduce(Context.inheriting, runs, context.for_run(runs[-1]))
    first, *others = [run.record.extra_env for run in runs if not run.record.is_build] or [()]
    shared = [one for one in first if "=" in one and all(one in other for other in others)]
    env = by_name([*shared, *context.options.env])
    patch = _patches_of(context, runs)
    return context.using(dataclasses.replace(context.options, env=tuple(env.values()), patch=patch))


def _patches_of(context: Context, runs: Sequence[Run]) -> tuple[str, ...]:
    """Name the files of the patches that these runs carried. Every commit that is tried has to get the same."""
    run = runs[-1]
    carried = run.record.patches
    if any(other.record.patches != carried for other in runs):
        raise UsageError("These runs did not all have the same --patch.", "Name one of them by its id.")
    if context.options.patch and tuple(context.patch_files) != carried:
        raise UsageError(f"Run {run.record.id} did not have that --patch.", "Leave out --patch, or the run.")
    for name in carried:
        replay.pinned(run, name)  # It raises if the file has changed.
    return context.options.patch or tuple(str(run.inputs / name) for name in carried)


def _keyed_by(question: Question, secrets: dict[str, str]) -> Question:
    """Make stored verdicts depend on the secrets of --env, which a step cannot hold, through a short hash of them.

    Three digits are too few to confirm a guess at a secret.
    """
    step = question.target.step
    step = replace(step, env=step.env | ({"TORCHREPRO_SECRETS": digest_of(secrets)[:3]} if secrets else {}))
    return dataclasses.replace(question, target=dataclasses.replace(question.target, step=step))


def from_options(
    context: Context, options: BisectOptions, tests: Sequence[str], category: str | None
) -> list[Question]:
    """Make the questions of a request that names no run."""
    check = check_of(context, options)
    if not (tests or check):
        raise UsageError("There is nothing to bisect.", "Name a run, or add --test, --script, --command or --build.")
    if context.config.suite.has_layer:
        raise UsageError(
            "Only a run of this suite has the files to test with.", "Test the bad commit, and bisect that run."
        )
    good, bad = named_ends(context, options)
    trees = [SourceTree(context.mirror, end.sha) for end in (bad, good) if end]
    questions = []
    for test in dict.fromkeys(_id_of(context, text, trees, category) for text in tests) or ("",):
        own = category or _category_of(context.config, test)
        plan = Planner(context.config, context.config.category(own), context.options, "").tests(
            [TestId.parse(test).module or "command"], (), {}
        )
        step = next(step for step in plan.steps if step.kind == "tests")
        files = check.files.inputs if check and check.files else {}
        target = check.target(step) if check else Target(test, step)
        questions.append(Question(target, own, bad, good, plan.inputs | files))
    return questions


def _id_of(context: Context, text: str, trees: Sequence[SourceTree], category: str | None) -> str:
    def devices() -> list[str]:
        if category:
            return ["cuda" if context.config.category(category).max_gpus else "cpu"]
        return ["cpu", "cuda"] if host_gpus(context).usable else ["cpu"]

    test = find_test(text, trees, devices)
    if test != text:
        context.progress.say(f"The test's full id is {test}")
    return test


def _category_of(config: Config, test: str) -> str:
    """Choose among the categories of a test's file. A case that names CUDA gets one with a GPU."""
    suite = config.suite
    parsed = TestId.parse(test)
    names = categories_of(parsed.module, suite) or [next(iter(suite.categories))]
    with_gpu = [name for name in (*names, *suite.categories) if suite.categories[name].min_gpus]
    return with_gpu[0] if with_gpu and "cuda" in parsed.case.lower() else names[0]


def from_runs(context: Context, runs: list[Run], options: BisectOptions, wanted: CaseOptions) -> list[Question]:
    """Make the questions of a request that names a run."""
    chosen = [(run, _cases(context, run, wanted)) for run in runs if not run.record.is_build]
    check_all_found(wanted.test, runs, [case for _, cases in chosen for case in cases])
    return [question for run, cases in chosen if cases for question in questions_of(context, run, cases, options)]


def _cases(context: Context, run: Run, wanted: CaseOptions) -> list[Case]:
    """Choose a run's cases to bisect. Unless --test names them, old and disputed failures are left out."""
    cases = chosen_cases(context, run, wanted)
    if wanted.test or not cases:
        return cases
    for case in cases:
        if case.disputed:
            context.progress.warn(f"Leaving out {case.id}, unless you name it with --test. {first_line(case.message)}")
    cases = [case for case in cases if not case.disputed]
    old = tests_that_are(context, run, "still_failing")
    if old:
        context.progress.say(
            f"Leaving out {run.record.category}'s failures that are not new ({len(old):,}). "
            "To bisect one, name it with --test."
        )
    return [case for case in cases if case.key not in old]


def check_plain(run: Run) -> None:
    """Refuse a run of edited sources or of a pull request, since no commit of the history has that code."""
    if run.record.category == CHECK:
        bad = run.record.image.torch.name if run.record.image.torch else run.record.sha
        line = line_of("bisect", "--bad", bad, "--script", "FILE")
        raise UsageError(f"Run {run.record.id} is of a script.", f"Give that again:\n  {line}")
    if {PartialReason.EDITED, PartialReason.PULL_REQUEST}.intersection(run.provenance.why_partial()):
        raise UsageError(
            f"Run {run.record.id} tested local edits or a pull request, so it cannot be bisected.",
            "Give bisect --good, --bad and --test, and no run.",
        )


def questions_of(context: Context, run: Run, cases: list[Case], options: BisectOptions) -> Iterator[Question]:
    """Make a question for each of these cases, with the run as its bad end."""
    record = run.record
    check_plain(run)
    if record.image.layer:  # No other image of the commit can stand in for it.
        if options.bad_image:
            raise UsageError(f"Only the image of run {record.id} has its suite's files.", "Leave out --bad-image.")
        RecordedImage(context, run).require()
    plan = _renamed_inputs(replay.recorded_plan(context, run), record.category)
    # The other wheels come from the index of the run's own.
    choose_accelerator(context, lambda: accelerator_named(record.image.wheel or ""))
    if options.project_bad or (options.project_good and not commit_in(run)):
        flag = "--project-bad" if options.project_bad else "--project-good"
        raise UsageError(f"{flag} does not apply to run {record.id}.", "Leave out the run, and give --project.")
    given = good_end(context, options)
    passed = {} if given else last_before(context, run, {case.key: case for case in cases})
    for case, target in zip(
        cases, targets_in(run, replay.with_timeout(plan, context.options.timeout), cases), strict=True
    ):
        earlier = passed.get(case.key)
        is_alike = earlier and earlier.record.patches == record.patches  # Or else its image will not do.
        good = End(earlier.record.sha, run=earlier if is_alike else None) if earlier else given
        bad = End(record.sha, ref=options.bad_image, run=run)
        since = options.project_good or (commit_in(earlier) if earlier else None)
        project = project_between(context, since, run, options)
        yield Question(target, record.category, bad, good, plan.inputs, project=project)


def project_between(context: Context, good: str | None, run: Run, options: BisectOptions) -> ProjectEnds | None:
    """Find a run's project, if it has moved since the commit `good`."""
    if good in (None, commit_in(run)) or options.metric or options.find_fix or context.engine.runs_in_place:
        return None
    if (project := recorded_project(context, run)) is None:
        return None
    try:
        project.repository.resolve(project.commit)
        return project_ends(project, good, options)
    except TorchreproError as error:
        if options.project_good:
            raise
        warning = f"The project has moved too, and is held at {project.commit[:12]}. {error.cause}"
        context.workspace.once(warning, partial(context.progress.warn, warning))
        return None


def _renamed_inputs(plan: Plan, category: str) -> Plan:
    """Put the category in the name of each input, since one record holds those of every category."""

    def renamed(step: Step) -> Step:
        mounts = tuple(replace(m, file=f"{category}-{m.file}") if m.file else m for m in step.needs.mounts)
        return replace(step, needs=replace(step.needs, mounts=mounts))

    return Plan(tuple(map(renamed, plan.steps)), {f"{category}-{name}": text for name, text in plan.inputs.items()})


def last_before(context: Context, run: Run, cases: dict[str, Case]) -> dict[str, Run]:
    """Find for each test the nearest earlier run in which it passed, or failed in another way."""
    found: dict[str, Run] = {}

    @cache
    def ancestors() -> set[str]:
        sha = context.mirror.resolve(run.record.sha)
        return set(context.mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", sha).split())

    # Two nights can share a commit, and then only their images differ.
    timeline, waiting = Timeline.before(context, run, with_own_commit=True), set(cases)
    for night, results in timeline.follow(waiting, depth=HISTORY_DEPTH * 2):
        is_same = night.record.sha == run.record.sha
        # A release of --torch is on a branch of its own.
        if not (is_same or (run.record.image.torch and commit_in(run)) or night.record.sha in ancestors()):
            continue
        for key, then in results.items():
            if _is_good_end(then, cases[key], is_same_commit=is_same and commit_in(night) == commit_in(run)):
                found[key] = night
                waiting.remove(key)
    return found


def _is_good_end(then: Result, case: Case, is_same_commit: bool) -> bool:
    """Whether an earlier result is free of the failure that `case` has."""
    if then.status == "failed":  # One commit's two errors are one break.
        return case.status == "failed" and not is_same_commit and can_search_between(then, case)
    if then.status == "cases-failed":  # A file that was only named, and did not fail as a whole, means all its cases.
        return case.status == "failed"
    # A record has an expected failure as a skip.
    return then.status == "passed" or (then.status == "skipped" and is_unexpected_success(case.message))
