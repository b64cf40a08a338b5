"""Upstream's list of disabled tests: fetched only on request, and then pinned in the record."""

from torchrepro.upstream import runtest
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.workspace.context import Context

_MAX_DISABLED_BYTES = 2**24


def disabled_tests(context: Context, given: str | None) -> bytes | None:
    source = given or context.config.platform.disabled_tests
    if source in (None, "none"):
        return None
    if str(source).startswith(("http://", "https://")):
        content = b"{}" if context.options.dry_run else _download(str(source))
    else:
        try:
            with (context.workspace.cwd / str(source)).open("rb") as file:
                content = file.read(_MAX_DISABLED_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read {source}: {error.strerror}.", "Name a JSON file or a URL.") from None
    if len(content) > _MAX_DISABLED_BYTES:
        raise UsageError(f"{source} is larger than the limit of 16 MiB.", "Check that it lists disabled tests.")
    return runtest.disabled_tests_file(content, str(source))


def _download(url: str) -> bytes:
    import requests

    from torchrepro.util.web import read_at_most, session

    try:
        with session().get(url, timeout=30, stream=True) as response:
            response.raise_for_status()
            return read_at_most(response, _MAX_DISABLED_BYTES + 1)
    except requests.RequestException as error:
        raise InfraError(f"Cannot fetch the disabled tests: {error}", "Pass --disabled-tests FILE or none.") from None
