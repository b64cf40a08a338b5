"""Plan a category's tests from today's config, to run at once or to store for shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torchrepro.config.schema import Category
from torchrepro.images.suite_layer import check_layer, with_layer
from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.plan import Plan
from torchrepro.model.record import UNKNOWN_COMMIT, Purpose
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.runner.recorder import Recorder
from torchrepro.selection.tiers import Selection
from torchrepro.store.baselines import history_source
from torchrepro.testing.durations import learned_durations, read_durations
from torchrepro.testing.plan import Planner
from torchrepro.testing.select import choose, tier_of
from torchrepro.testing.shards import with_estimates
from torchrepro.testing.start import start_record
from torchrepro.upstream import runtest
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.web import is_url, shown_url
from torchrepro.workspace.actions import current_workflow_run
from torchrepro.workspace.commit import lasting_name, resolve
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import pinned_options
from torchrepro.workspace.reproduce import SANITY, reproduce_line
from torchrepro.workspace.web import downloader

_MAX_DISABLED_BYTES = 2**24


@dataclass(frozen=True)
class FreshJob:
    """One category's tests, planned from the config and the options instead of from a record."""

    context: Context
    category: str
    options: PlanOptions
    how: RunOptions

    @property
    def settings(self) -> Category:
        return Category(timeout=1800) if self.category == SANITY else self.context.config.category(self.category)

    @property
    def tier(self) -> str:
        return "" if self.options.include or self.category == SANITY else tier_of(self.context, self.options)

    def _planner(self, image: ImageUnderTest) -> Planner:
        return Planner(
            self.context.config,
            self.settings,
            self.context.options,
            image.runnable,
            self.options.keyword,
            image.contents.env if image.contents else {},
            disabled_tests(self.context, self.options.disabled_tests),
            image.identity.layer,
        )

    def plan(self, image: ImageUnderTest) -> Plan:
        if self.category == SANITY:
            return self._planner(image).sanity_gate()
        selection = choose(self.context, image, self.category, self.options)
        return self._plan(image, selection, self.how.shard[1] if self.how.shard else None)

    def _plan(self, image: ImageUnderTest, selection: Selection, shards: int | None) -> Plan:
        """Make the steps. With `shards`, the plan also has the estimates that balance them."""
        if self.context.config.platform.full_tier_script and self.tier == "full":
            return self._planner(image).script_shards(shards or self.settings.shards)
        durations = self._durations(image.sha, is_sharded=shards is not None)
        plan = self._planner(image).tests(selection.tests, selection.unknown, durations, selection.keywords)
        return with_estimates(plan, durations) if shards else plan

    def _durations(self, sha: str, is_sharded: bool) -> Mapping[str, float]:
        if self.options.durations:
            return read_durations(self.options.durations)
        # Shards on several runners must agree, and each runner has learned other times.
        if not is_sharded or (self.how.shard and current_workflow_run()):
            return self.context.config.suite.known_durations
        return learned_durations(history_source(self.context), self.category, sha)

    def start(self, plan: Plan, image: ImageUnderTest, purpose: Purpose = "ci") -> Recorder:
        """Start the record of a run of this plan."""
        filtered = bool(self.options.given(Effect.FILTERS))
        recorder = start_record(self.context, self.category, plan, image, purpose=purpose, filtered=filtered)
        recorder.record.tier, recorder.record.reproduce = self.tier, self._reproduce(image)
        return recorder

    def _reproduce(self, image: ImageUnderTest) -> str:
        """Write the command that makes the same plan again."""
        context, sha, torch = self.context, image.sha, image.identity.torch
        may_find_steps = bool(context.registry or self.how.shard) and not context.options.image
        base = self.options.delta.base  # A name such as main moves.
        options = replace(self.options, delta=replace(self.options.delta, base=base and resolve(context, base)))
        listed = options.disabled_tests
        if listed and listed != "none" and not is_url(listed):
            options = replace(options, disabled_tests=str(context.workspace.cwd / listed))  # Found from any folder.
        where = replace(
            context.options,
            platform=context.config.name,
            sha=None if torch or sha == UNKNOWN_COMMIT else lasting_name(context, sha),
            torch=torch.name if torch else context.options.torch,
            fresh=may_find_steps,
        )
        line = reproduce_line(self.category, pinned_options(context, where), self.how, options)
        is_gone = current_workflow_run() and not (context.registry or torch or where.image)  # With its runner.
        return f"{line} --build" if where.project and is_gone else line

    def store_plan(self, image: ImageUnderTest, selection: Selection, shards: int) -> Run:
        """Save a record of steps that have not run, from which other jobs take their shards."""
        check_layer(self.context, self.options.layer)
        image = with_layer(self.context, image, self.options.layer)
        plan = self._plan(image, selection, shards)
        recorder = self.start(Plan(()), image, "plan")
        for step in plan.steps:
            recorder.add(step)
        recorder.pin(plan.inputs)
        record = recorder.record
        record.absent, record.estimates = plan.absent, plan.estimates
        record.conclusion, record.reason = Conclusion.SKIPPED, "This is a plan, which `test --plan` runs."
        recorder.run.save()
        return recorder.run


def disabled_tests(context: Context, given: str | None) -> bytes | None:
    """Read upstream's list of disabled tests from a file or a URL, if one is named. The record then pins it."""
    source = given or context.config.platform.disabled_tests
    if source is None or source == "none":
        return None
    if is_url(source):
        fix = "Check the network, or pass --disabled-tests FILE or none."
        content = b"{}" if context.options.dry_run else downloader(context, fix).read(source, _MAX_DISABLED_BYTES)
        return runtest.disabled_tests_file(content, shown_url(source))
    try:
        with (context.workspace.cwd / source).open("rb") as file:
            content = file.read(_MAX_DISABLED_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.", "Name a JSON file or a URL.") from None
    if len(content) > _MAX_DISABLED_BYTES:
        raise UsageError(f"{source} is larger than the limit of 16 MiB.", "Check that it lists disabled tests.")
    return runtest.disabled_tests_file(content, source)
