"""The commands that CI calls: build, select, test, sanity and nightly."""

from collections.abc import Iterable

from torchrepro.cli.results import Result, exit_code, several, worst_code
from torchrepro.cli.summary import show_dry_run, show_run, styled, table
from torchrepro.cli.terminal import Terminal
from torchrepro.core.runs import Run
from torchrepro.core.units import plural
from torchrepro.pipeline.choosing import DEFAULT_TIER, UNCHECKED, choose
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.images import NoImage, imagine_subject, obtain_subject
from torchrepro.pipeline.nightly import build_then_test, requested_categories
from torchrepro.pipeline.testing import SANITY


def show_runs(context: Context, terminal: Terminal, runs: Iterable[Run]) -> Result:
    """The document is the last run's."""
    ended = []
    for run in runs:
        (show_dry_run if context.request.dry_run else show_run)(terminal, run)
        ended.append(run)
    return Result(worst_code([exit_code(run, context.request) for run in ended]), ended[-1].document(), tuple(ended))


def build_command(context: Context, terminal: Terminal) -> Result:
    return show_runs(context, terminal, build_then_test(context, [], builds=True))


def test_command(context: Context, terminal: Terminal) -> Result:
    category = str(context.request.category)
    context.config.category(category)
    return show_runs(context, terminal, build_then_test(context, [category], context.request.build))


def sanity_command(context: Context, terminal: Terminal) -> Result:
    return show_runs(context, terminal, build_then_test(context, [SANITY], context.request.build))


def nightly_command(context: Context, terminal: Terminal) -> Result:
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
