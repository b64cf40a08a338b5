"""Upstream's list of disabled tests: fetched only on request, and then pinned in the record."""

from torchrepro.upstream import runtest
from torchrepro.util.errors import UsageError
from torchrepro.util.web import is_url, shown_url
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import downloader

_MAX_BYTES = 2**24


def disabled_tests(context: Context, given: str | None) -> bytes | None:
    source = given or context.config.platform.disabled_tests
    if source is None or source == "none":
        return None
    if is_url(source):
        fix = "Check the network, or pass --disabled-tests FILE or none."
        content = b"{}" if context.options.dry_run else downloader(context, fix).read(source, _MAX_BYTES)
        return runtest.disabled_tests_file(content, shown_url(source))
    try:
        with (context.workspace.cwd / source).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.", "Name a JSON file or a URL.") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{source} is larger than the limit of 16 MiB.", "Check that it lists disabled tests.")
    return runtest.disabled_tests_file(content, source)
