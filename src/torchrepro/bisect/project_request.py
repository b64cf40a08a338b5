"""Make the questions of a bisection with --project that has no run to start from.

The project is installed on the bad end. With no check of the user's own, its tests are then run there, as `test` would
run them, and each failure is a question.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchrepro.answers.findings import Finding
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.ends import named_ends
from torchrepro.bisect.questions import Question, last_before, project_ends
from torchrepro.bisect.repositories.whose import WhoseSearch
from torchrepro.bisect.versions.driver import installed_ends, search_between
from torchrepro.bisect.versions.finding import finding_of
from torchrepro.bisect.versions.request import VersionRequest
from torchrepro.bisect.versions.search import VersionSearch
from torchrepro.bisect.versions.shelf import Stop
from torchrepro.config.categories import requested_categories
from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.images.labels import local_ref
from torchrepro.images.stored import NamedImage
from torchrepro.images.suite_layer import check_layer, with_layer
from torchrepro.images.under_test import ImageUnderTest, identify, torch_under_test
from torchrepro.model.record import UNKNOWN_COMMIT
from torchrepro.model.run import Run
from torchrepro.model.testid import TestId, is_case
from torchrepro.model.testnames import read_name
from torchrepro.options.project import split_revision
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.options.testing import LayerOptions, PlanOptions, RunOptions
from torchrepro.probe.checks import check_of, plain_step
from torchrepro.repro.cases import check_all_found, chosen_cases, targets_in, with_ids
from torchrepro.testing.fresh import FreshJob
from torchrepro.testing.replay import recorded_plan
from torchrepro.testing.run import run_on
from torchrepro.upkeep.holds import release
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in, project_of, recorded_project


def at_its_bad_end(context: Context, options: BisectOptions) -> Context:
    """Check the options that are about a project, and have --project name the commit of --project-bad."""
    given = context.options.project
    if options.project_good and (options.metric or options.find_fix):
        raise UsageError("--project-good goes with a failure, and not with --metric or --find-fix.", "Leave it out.")
    if not (given and options.project_bad):
        return context
    return context.using(replace(context.options, project=f"{split_revision(given)[0]}#{options.project_bad}"))


def as_versions(
    context: Context, run: Run, wanted: CaseOptions, options: BisectOptions
) -> tuple[Context, CaseOptions, BisectOptions] | None:
    """Restate a project's run on a --torch as the options that name its ends. None if it has no failure."""
    torch, own = run.record.image.torch, context.for_run(run)
    project, cases = recorded_project(own, run), chosen_cases(own, run, with_ids(wanted, [run]))
    assert torch and project
    if not cases:
        return None
    if not run.is_own and torch.kind not in ("release", "nightly"):
        raise UsageError(f"Run {run.record.id} is not this host's own.", "Name its ends, with --bad and --project.")
    earlier = next(iter(last_before(own, run, {case.key: case for case in cases}).values()), None)
    then = earlier.record.image.torch if earlier and earlier.is_own else None
    options = replace(
        options,
        bad=torch.name,
        good=options.good or (then.name if then and then.name != torch.name else None),
        project_good=options.project_good or (commit_in(earlier) if earlier else None),
    )
    env = (*(one for one in run.record.extra_env if "=" in one), *context.options.env)
    pip = context.options.pip or (torch.pip if run.is_own else ())
    location = context.options.project or f"{project.repository.url}#{project.commit}"
    own = own.using(replace(own.options, project=location, platform=None, pip=pip, env=env))
    return at_its_bad_end(own, options), CaseOptions(test=tuple(case.id for case in cases)), options


def _keyword(tests: Sequence[str]) -> str | None:
    """Narrow the first run to the functions that --test names, if each of them names one."""
    ids = [read_name(text).id for text in tests]
    functions = [TestId.parse(test).function for test in ids if is_case(test)]
    return " or ".join(dict.fromkeys(functions)) if len(functions) == len(ids) <= 100 else None


def _questions(
    context: Context,
    tested: ImageUnderTest,
    ends: tuple[End | None, End],
    category: str | None,
    wanted: CaseOptions,
    options: BisectOptions,
) -> list[Question]:
    project, check, (good, bad) = project_of(context), check_of(context, options), ends
    assert project
    moved = project_ends(project, options.project_good, options)
    tested = with_layer(context, tested, LayerOptions())
    bad = replace(bad, image=NamedImage(context, tested.identity.id).obtain())
    category = category or requested_categories(context.config, ())[0]
    if check:
        assert tested.contents
        target = check.target(plain_step(context, True, "", tested.contents.env, category))
        return [Question(target, category, bad, good, check.files.inputs if check.files else {}, project=moved)]
    context.progress.say("Running the project's tests on the bad end.")
    plan = PlanOptions(keyword=_keyword(wanted.test) or None)
    run = run_on(FreshJob(replace(context, purpose="ci"), category, plan, RunOptions()), tested)
    raise_if_cancelled()
    if run.record.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE):
        fix = f"See {run.path}." + ("" if category == "cpu" else " To test it with no GPU, add --category cpu.")
        raise InfraError(f"The project's tests did not run on the bad end. {run.record.reason}", fix)
    wanted = with_ids(wanted, [run])
    cases = chosen_cases(context, run, replace(wanted, flaky=False))
    check_all_found(wanted.test, [run], cases)
    steps = recorded_plan(context, run)
    targets = targets_in(run, steps, cases)
    return [Question(target, category, replace(bad, run=run), good, steps.inputs, project=moved) for target in targets]


def between_commits(
    context: Context, category: str | None, wanted: CaseOptions, options: BisectOptions
) -> list[Question]:
    """Make the questions for two commits of a platform."""
    check_layer(context, LayerOptions())
    good, bad = named_ends(context, options)
    stored = StoredImages(replace(context, purpose="bisect"), f"bisect-project-{context.workspace.id}")
    try:
        image = stored.image_of(bad)
    finally:
        release(context.home, stored.name)
    if image is None:
        raise UsageError(f"PyTorch does not build at {bad.sha[:12]}.", "To find what broke that, use --build.")
    ref = bad.ref or local_ref(context.config, bad.sha)
    tested = ImageUnderTest(identify(image, ref), bad.sha, inspect(context, image, image.id))
    return _questions(context.for_commit(bad.sha), tested, (good, bad), category, wanted, options)


@dataclass
class VersionsSide:
    """PyTorch's side of a project's search, where its ends are published versions."""

    request: VersionRequest
    good: Stop | None
    bad: Stop

    @classmethod
    def of(cls, request: VersionRequest) -> "VersionsSide":
        check_layer(request.shelf.context, LayerOptions())
        return cls(request, *installed_ends(request))

    def _end(self, stop: Stop) -> End:
        shelf = self.request.shelf
        return End(shelf.commit(stop) or UNKNOWN_COMMIT, image=shelf.at_hand(stop))

    def questions(self, wanted: CaseOptions) -> list[Question]:
        request, context, bad = self.request, self.request.shelf.context, self._end(self.bad)
        assert bad.image
        good, tested = self._end(self.good) if self.good else None, torch_under_test(context, bad.image)
        return _questions(context, tested, (good, bad), request.category, wanted, request.options)

    def search(self, bisection: Bisection, question: Question) -> WhoseSearch:
        return _WhoseVersion(bisection, question, self.request.options, side=self)


@dataclass(kw_only=True)
class _WhoseVersion(WhoseSearch):
    side: VersionsSide
    _versions: VersionSearch | None = None
    _model: Image | None = None

    def _start_torch(self, model: Image) -> None:
        side, self._model = self.side, model
        side.request.shelf.model = model
        self._versions = search_between(self.bisection, side.request, self.question.target, side.good, side.bad)
        self._versions.run()

    def _finish_torch(self) -> None:
        """Do nothing, as a search between versions compiles nothing."""

    def _finding_of_torch(self) -> Finding:
        if self._versions is None:
            return super()._finding_of_torch()
        self.side.request.shelf.model = self._model
        return finding_of(self._versions)
