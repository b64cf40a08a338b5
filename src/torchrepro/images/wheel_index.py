"""Read wheels' names, as in a package index's list of nightlies, and say why a night is missing from it."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from torchrepro.engine.base import Image
from torchrepro.images.labels import recipe_detail
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import NotFound, shown_url
from torchrepro.workspace.context import Context
from torchrepro.workspace.downloads import downloader

_MAX_LISTING = 2**26
_FIX = "Check the network and wheel.index."
_STALE_AFTER = timedelta(days=7)
_NIGHTLY_VERSION = re.compile(r"[\d.]+\.dev(\d{4})(\d\d)(\d\d)(\+[\w.]+)?")


class Night(Struct, frozen=True):
    """A published nightly wheel."""

    date: str  # 2026-08-19
    version: str  # 2.14.0.dev20260819+cu130


def night_of(image: Image) -> Night | None:
    """None if its torch is no nightly wheel."""
    found = _NIGHTLY_VERSION.search(recipe_detail(image.labels, "wheel") or "")
    return Night("-".join(found.group(1, 2, 3)), found[0]) if found else None


def is_torch_wheel(file: Path) -> bool:
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        return parse_wheel_filename(file.name)[0] == "torch"
    except InvalidWheelFilename:
        raise UsageError(f"{file.name} is not named as a wheel is.", "Restore its name, which pip reads.") from None


def _index(context: Context) -> str:
    assert context.config.platform.wheel
    return context.config.platform.wheel.index.rstrip("/")


def published_versions(context: Context) -> dict[date, str]:
    """The index is asked once."""

    def read() -> dict[date, str]:
        try:
            listing = downloader(context, _FIX).read(f"{_index(context)}/torch/", _MAX_LISTING)
        except NotFound:
            return {}
        return versions_by_night(listing.decode(errors="replace"))

    return context.workspace.once(("wheel index", _index(context)), read)


def nightly_version(context: Context, night: date) -> str:
    """The version of that night's wheel, and never an older one."""
    versions = published_versions(context)
    if night not in versions:
        cause = f"{shown_url(_index(context))} has no wheel of torch for {night}."
        raise InfraError(cause, _why_not(night, sorted(versions)))
    return versions[night]


def index_lacks(context: Context, project: str) -> bool:
    """An index in a bucket refuses the page of a project that it does not have."""
    from packaging.utils import canonicalize_name

    with downloader(context, _FIX).get(f"{_index(context)}/{canonicalize_name(project)}/") as response:
        return response.status_code in (403, 404)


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
