"""The commands that CI calls: build, test, sanity and nightly."""

from collections.abc import Iterable
from dataclasses import replace

from torchrepro.cli.results import Result, exit_code, several, worst_code
from torchrepro.cli.summary import show_dry_run, show_run, styled, table
from torchrepro.cli.terminal import Terminal
from torchrepro.investigate.lookup import find_runs
from torchrepro.model.run import Run
from torchrepro.store.registry import publish
from torchrepro.testing.nightly import build_then_test, requested_categories
from torchrepro.testing.run import SANITY, run_recorded
from torchrepro.testing.shards import PLANNING_OPTIONS
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def show_runs(context: Context, terminal: Terminal, runs: Iterable[Run]) -> Result:
    """The document is the last run's."""
    request, ended, codes = context.request, [], []
    for run in runs:
        if request.push and not request.dry_run and run.record.conclusion != Conclusion.CANCELLED:
            codes.append(try_to_publish(context, terminal, run))
        (show_dry_run if context.request.dry_run else show_run)(terminal, run)
        ended.append(run)
        codes.append(exit_code(run, request))
    return Result(worst_code(codes), ended[-1].document(), tuple(ended))


def try_to_publish(context: Context, terminal: Terminal, run: Run) -> int:
    """A registry that is down makes the exit code an error, but loses no result and stops no later category."""
    try:
        publish(context, run)
    except InfraError as error:
        terminal.warn(f"Run {run.record.id} was not pushed. {error}\n`report {run.record.id} --push` tries again.")
        return error.exit_code
    return 0


def build_command(context: Context, terminal: Terminal) -> Result:
    result = show_runs(context, terminal, build_then_test(context, [], builds=True))
    record = result.runs[0].record
    is_ready = record.conclusion == Conclusion.SUCCESS and record.image.digest
    set_outputs(sha=record.sha, image=f"{record.image.repository}@{record.image.digest}" if is_ready else "")
    return result


def test_command(context: Context, terminal: Terminal) -> Result:
    category = str(context.request.category)
    return _test(context, terminal, category)


def _test(context: Context, terminal: Terminal, category: str) -> Result:
    request = context.request
    if request.build and request.image:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    if (unused := request.flags("no_cache", "rebuild_toolchain", "reuse", "wheel")) and not (
        request.build or context.planned_here
    ):
        raise UsageError(f"{unused[0]} applies to a build, and this command makes none.", "Add --build.")
    if request.replay or request.plan:
        recorded = "--replay" if request.replay else "--plan"
        if others := request.flags(*PLANNING_OPTIONS, "fresh", "tier", *(("shard", "plan") if request.replay else ())):
            raise UsageError(
                f"{recorded} runs recorded steps, so {others[0]} cannot apply.", "Leave out one of the two."
            )
    if request.replay is None:
        if category != SANITY:
            context.config.category(category)
        return show_runs(context, terminal, build_then_test(context, [category], request.build))
    (run,) = find_runs(context, request.replay, category)
    if request.sha and not run.record.sha.startswith(request.sha.lower()):
        raise UsageError(f"Run {run.record.id} is of commit {run.record.sha[:12]}.", "Leave out --sha.")
    context = context.for_run(run)
    return show_runs(context, terminal, [run_recorded(context, run)])


def sanity_command(context: Context, terminal: Terminal) -> Result:
    return _test(context, terminal, SANITY)


def nightly_command(context: Context, terminal: Terminal) -> Result:
    context.planned_here = True
    if not (context.request.tier or context.request.include):
        context.request = replace(context.request, tier="nightly")
    result = show_runs(context, terminal, build_then_test(context, requested_categories(context), builds=True))
    if not context.request.dry_run:
        rows = table("Job", "Conclusion", "Test cases", "Run")
        for record in (run.record for run in result.runs):
            counts = "" if record.category == "build" else str(record.counts)
            rows.add_row(record.category, styled(record.conclusion), counts, record.id)
        terminal.show("", rows)
    return Result(result.exit_code, several(result.runs), result.runs)
