"""Give a command the HTTP client of util/web.py, with its platform's `ca_bundle`."""

from torchrepro.model.run import Run
from torchrepro.util.errors import UsageError
from torchrepro.util.web import Downloader, Web
from torchrepro.workspace.context import Context


def web_for_publishing(context: Context, run: Run | None = None) -> Web:
    """Return the client for sending results, on the platform that --platform names or else on the run's.

    A wrong config only gives a warning here, since it may be the very failure that has to be reported.
    """
    if run and not context.options.platform:
        context = context.on_platform(run.record.platform)
    try:
        return context.web
    except UsageError as error:
        warning = f"Results are sent without the platform's ca_bundle. {error.cause}"
        context.workspace.once(warning, lambda: context.progress.warn(warning))
        return Web()


def downloader(context: Context, fix: str) -> Downloader:
    """Return a downloader whose errors advise `fix`."""
    return Downloader(fix, context.web)
