"""The commands that CI calls: build, select, test, sanity and nightly."""

from collections.abc import Iterable

from torchrepro.cli.results import Result, exit_code, several, worst_code
from torchrepro.cli.summary import show_dry_run, show_run, styled, table
from torchrepro.cli.terminal import Terminal
from torchrepro.core.errors import Conclusion, InfraError, UsageError
from torchrepro.core.runs import Run
from torchrepro.core.units import plural
from torchrepro.investigate.lookup import find_runs
from torchrepro.pipeline.choosing import DEFAULT_TIER, UNCHECKED, choose
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.exchange import publish
from torchrepro.pipeline.images import NoImage, imagine_subject, obtain_subject
from torchrepro.pipeline.nightly import build_then_test, requested_categories
from torchrepro.pipeline.testing import SANITY, run_recorded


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
    return show_runs(context, terminal, build_then_test(context, [], builds=True))


def test_command(context: Context, terminal: Terminal) -> Result:
    category = str(context.request.category)
    return _test(context, terminal, category)


def _test(context: Context, terminal: Terminal, category: str) -> Result:
    request = context.request
    if request.build and request.image:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    if (unused := request.flags("no_cache", "rebuild_toolchain")) and not (request.build or context.planned_here):
        raise UsageError(f"{unused[0]} applies to a build, and this command makes none.", "Add --build.")
    if request.replay is None:
        if category != SANITY:
            context.config.category(category)
        return show_runs(context, terminal, build_then_test(context, [category], request.build))
    if others := request.flags("fresh", "build", "tier", "include", "keyword", "timeout", "memory", "disabled_tests"):
        raise UsageError(f"--replay runs the recorded steps, so {others[0]} cannot apply.", "Leave out one of the two.")
    (run,) = find_runs(context, request.replay, category)
    if request.sha and not run.record.sha.startswith(request.sha.lower()):
        raise UsageError(f"Run {run.record.id} is of commit {run.record.sha[:12]}.", "Leave out --sha.")
    context = context.for_run(run)
    return show_runs(context, terminal, [run_recorded(context, run)])


def sanity_command(context: Context, terminal: Terminal) -> Result:
    return _test(context, terminal, SANITY)


def nightly_command(context: Context, terminal: Terminal) -> Result:
    context.planned_here = True
    result = show_runs(context, terminal, build_then_test(context, requested_categories(context), builds=True))
    if not context.request.dry_run:
        rows = table("Job", "Conclusion", "Test cases", "Run")
        for record in (run.record for run in result.runs):
            counts = "" if record.category == "build" else str(record.counts)
            rows.add_row(record.category, styled(record.conclusion), counts, record.id)
        terminal.show("", rows)
    return Result(result.exit_code, several(result.runs), result.runs)


def select_command(context: Context, terminal: Terminal) -> Result:
    request = context.request
    categories = [request.category] if request.category else requested_categories(context)
    for category in categories:
        context.config.category(category)
    try:
        subject = imagine_subject(context) if request.dry_run else obtain_subject(context)
    except NoImage as missing:
        if request.image:
            raise
        terminal.warn(missing.cause)
        subject = imagine_subject(context)
    if not subject.identity.id:
        terminal.say(UNCHECKED)
    chosen = {category: choose(context, subject, category) for category in categories}
    for category, selection in chosen.items():
        terminal.show(f"{category}: {plural(len(selection.tests), 'file')}", style="bold")
        terminal.write("".join(f"  {test}\n" for test in selection.tests))
    document = {
        "platform": context.config.name,
        "sha": subject.sha,
        "tier": request.tier or DEFAULT_TIER,
        "checked": bool(subject.identity.id),
        "categories": {category: list(selection.tests) for category, selection in chosen.items()},
        "unknown": sorted({test for selection in chosen.values() for test in selection.unknown}),
    }
    return Result(0, document)
