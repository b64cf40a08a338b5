"""The whole pipeline on this host."""

from collections.abc import Iterator

from torchrepro.images.build import build
from torchrepro.images.suite_layer import check_request
from torchrepro.model.run import Run
from torchrepro.testing.run import run_category
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.context import Context


def requested_categories(context: Context) -> list[str]:
    config, asked = context.config, context.request.categories
    if asked in ((), ("all",)):
        return list(config.platform.default_categories or config.suite.categories)
    if asked == ("build-only",):
        return []
    for category in asked:
        config.category(category)
    return list(asked)


def build_then_test(context: Context, categories: list[str], builds: bool) -> Iterator[Run]:
    """Yields each run as it ends. A failed category does not stop the next."""
    if builds and not (context.request.image and categories):
        context.planned_here = True
        if categories:
            check_request(context)
        yield (run := build(context))
        if run.record.conclusion != Conclusion.SUCCESS and not context.request.dry_run:
            return
    for category in categories:
        yield (run := run_category(context, category))
        if run.record.conclusion == Conclusion.CANCELLED:
            return
