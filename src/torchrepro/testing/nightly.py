"""Run a whole nightly on this host: the build, and then each category's tests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchrepro.images.suite_layer import check_layer
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.testing.run import run_category
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.context import Context


def build_then_test(
    context: Context, categories: Sequence[str], building: BuildOptions, options: PlanOptions, how: RunOptions
) -> Iterator[Run]:
    """Yield each run as it ends. A failed build stops the rest, and a failed category does not."""
    if how.build:
        context = replace(context, planned_here=True)
    if how.build and not (context.options.image and categories):
        from torchrepro.images.build import build  # Most calls only test, and start sooner without it.

        if categories:
            check_layer(context, options.layer)
        run = build(context, building)
        yield run
        if run.record.conclusion != Conclusion.SUCCESS and not context.options.dry_run:
            return
    for category in categories:
        run = run_category(context, category, options, how)
        yield run
        if run.record.conclusion == Conclusion.CANCELLED:
            return
