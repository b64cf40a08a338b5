"""Give a command the HTTP client of util/web.py, with its platform's `ca_bundle`."""

from torchrepro.model.run import Run
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.web import Downloader, Web
from torchrepro.workspace.context import Context


def web_of(context: Context) -> Web:
    """Return the client for the context's platform. Raises UsageError if its `ca_bundle` is unusable."""
    named = context.config.platform.ca_bundle
    # Reading `network` checks the file.
    bundle = user_path(context.workspace.cwd, named) if named and context.network.ca_bundle else None
    return context.workspace.once(("web", bundle), lambda: Web(bundle))


def web_for_publishing(context: Context, run: Run | None = None) -> Web:
    """Return the client for sending results, on the platform that --platform names or else on the run's.

    A wrong config only gives a warning here, since it may be the very failure that has to be reported.
    """
    if run and not context.options.platform:
        context = context.on_platform(run.record.platform)
    try:
        return web_of(context)
    except UsageError as error:
        warning = f"Results are sent without the platform's ca_bundle. {error.cause}"
        context.workspace.once(warning, lambda: context.progress.warn(warning))
        return Web()


def downloader(context: Context, fix: str) -> Downloader:
    """Return a downloader whose errors advise `fix`."""
    return Downloader(fix, web_of(context))
