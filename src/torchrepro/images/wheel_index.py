"""Read wheels' names, as in a package index's list of nightlies, and say why a night is missing from it."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import Downloader, NotFound, shown_url

_MAX_LISTING = 2**26
_STALE_AFTER = timedelta(days=7)


def is_torch_wheel(file: Path) -> bool:
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        return parse_wheel_filename(file.name)[0] == "torch"
    except InvalidWheelFilename:
        raise UsageError(f"{file.name} is not named as a wheel is.", "Restore its name, which pip reads.") from None


def nightly_version(downloader: Downloader, index: str, night: date) -> str:
    """The version of that night's wheel, and never an older one."""
    try:
        listing = downloader.read(f"{index.rstrip('/')}/torch/", _MAX_LISTING)
    except NotFound:
        listing = b""
    versions = versions_by_night(listing.decode(errors="replace"))
    if night not in versions:
        raise InfraError(f"{shown_url(index)} has no wheel of torch for {night}.", _why_not(night, sorted(versions)))
    return versions[night]


def versions_by_night(listing: str) -> dict[date, str]:
    """A nightly's version ends in its date, as 2.14.0.dev20260819+cu130 does. The last of a night stands."""
    from packaging.utils import parse_wheel_filename

    versions = {}
    for word in re.split(r"""[\s"'<>/#?]""", unquote(listing)):
        with suppress(ValueError):  # It is no wheel, or no nightly one.
            project, version, _, _ = parse_wheel_filename(word)
            if project == "torch":
                versions[datetime.strptime(str(version.dev), "%Y%m%d").date()] = str(version)
    return versions


def _why_not(night: date, others: list[date]) -> str:
    if not others:
        return "It holds no nightly wheels of torch at all. Check wheel.index."
    oldest, newest = others[0], others[-1]
    if newest < night - _STALE_AFTER:
        return f"Its newest is of {newest}, so it seems to be no longer fed. Point wheel.index at a current one."
    if night < oldest:
        return f"Its oldest is of {oldest}, so that night's has expired or never existed. Name a later one with --sha."
    if night < newest:
        return "It has later ones, so that night's failed to build. Name another night with --sha."
    return "It may have failed to build, or not be out yet. Try later, or name another night with --sha."
