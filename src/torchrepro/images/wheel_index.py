"""Find the index of nightly wheels, pick the wheels that fit the platform, and say why a night has none.

Upstream retires its CUDA and ROCm indexes as new versions arrive, so wheel.index may end in {cuda} or {rocm}. One
command uses one index: that of the version or run that it names, or else the newest that upstream built that night and
that got a wheel in the week up to it. `build.expect` can narrow the choice.
"""

import platform
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path

from msgspec import Struct

from torchrepro.engine.base import Image
from torchrepro.images.contents import wheel_tags
from torchrepro.images.labels import recipe_detail
from torchrepro.images.package_index import ABSENT, ABSENT_FROM_BUCKET, IndexFile, lacks_project, list_files
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import shown_url
from torchrepro.workspace.agreement import PLACEHOLDERS, Accelerator, choose_accelerator, stated_accelerator
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import downloader

_FIX = "Check the network and wheel.index."
_STALE_AFTER = timedelta(days=7)
# It lists what upstream builds each night. An index has no such list, and keeps its page when it is retired.
_BUILD_MATRIX = ".github/scripts/generate_binary_build_matrix.py"
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NIGHTLY_VERSION = re.compile(r"[\d.]+\.dev(\d{4})(\d\d)(\d\d)(\+[\w.]+)?")


class Night(Struct, frozen=True):
    """A published nightly wheel."""

    date: str  # 2026-08-19
    version: str  # 2.14.0.dev20260819+cu130


class Listed(Struct, frozen=True):
    """One nightly wheel of an index."""

    night: date
    version: str
    tags: frozenset[str]  # cp313-cp313-manylinux_2_28_x86_64


def night_of(image: Image) -> Night | None:
    """Return the nightly wheel that an image was made from, if it was."""
    found = _NIGHTLY_VERSION.search(recipe_detail(image.labels, "wheel") or "")
    return Night("-".join(found.group(1, 2, 3)), found[0]) if found else None


def is_torch_wheel(file: Path) -> bool:
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        return parse_wheel_filename(file.name)[0] == "torch"
    except InvalidWheelFilename:
        raise UsageError(f"{file.name} is not named as a wheel is.", "Restore its name, which pip reads.") from None


def _address(context: Context, accelerator: Accelerator | None) -> str:
    """Return wheel.index, with the accelerator in place of its last part if one is given."""
    assert context.config.platform.wheel
    index = context.config.platform.wheel.index.rstrip("/")
    return f"{index.rpartition('/')[0]}/{accelerator.variant}" if accelerator else index


def index_address(context: Context, night: str = "") -> str:
    """Return the address of this command's index.

    If none is chosen yet, choose the newest that was active that night.
    """

    def find() -> Accelerator:
        nights = context.mirror.nightlies()
        for day in (night, nights[0].date) if nights else ():
            if found := newest_active_index(context, day):
                return found
        raise InfraError(
            f"No index that the latest nightly's {_BUILD_MATRIX} names has a recent wheel for this platform.",
            f"Check the network, or put a version in place of the braces in wheel.index, {_address(context, None)}.",
        )

    return _address(context, choose_accelerator(context, find))


def newest_active_index(context: Context, day: str) -> Accelerator | None:
    """Return the newest accelerator whose index got a wheel in the week up to that day.

    One missing night does not retire an index, so a failed build upstream never changes the CUDA that is tested.
    """
    night = next((night for night in context.mirror.nightlies() if night.date == day), None)
    wanted = stated_accelerator(context.config.platform)
    if night is None or wanted is None or wanted.kind not in PLACEHOLDERS.values():
        return None
    script = context.mirror.files(night.source, (_BUILD_MATRIX,)).get(_BUILD_MATRIX, b"").decode(errors="replace")
    listed = re.search(rf"(?m)^{wanted.kind.upper()}_ARCHES\b[^=]*=\s*\[([^]]*)", re.sub("#.*", "", script))
    versions = re.findall(r"\d+\.\d+", listed[1]) if listed else []
    last = date.fromisoformat(day)
    for version in sorted(versions, key=lambda text: [*map(int, text.split("."))], reverse=True):
        candidate = Accelerator(wanted.kind, version)
        if candidate.agrees_with(wanted):
            wheels = _wheels_in(context, _address(context, candidate))
            if any(last - _STALE_AFTER <= wheel.night <= last and fits(context, wheel.tags) for wheel in wheels):
                return candidate
    return None


def _wheels_in(context: Context, index: str) -> list[Listed]:
    """List the nightly wheels of torch in an index, which is asked once for each invocation."""

    def read() -> list[Listed]:
        # From the index that the config names outright, a 403 is a real refusal.
        absent = ABSENT if index == _address(context, None) else ABSENT_FROM_BUCKET
        return nightly_wheels(list_files(downloader(context, _FIX), index, "torch", absent))

    return context.workspace.once(("wheel index", index), read)


def nightly_wheels(files: Iterable[IndexFile]) -> list[Listed]:
    """Pick the wheels whose version ends in a date, as 2.14.0.dev20260819+cu130 does."""
    wheels = []
    for file in files:
        if file.tags:
            with suppress(ValueError):  # It is a release.
                night = datetime.strptime(str(file.version.dev), "%Y%m%d").date()
                wheels.append(Listed(night, str(file.version), frozenset(map(str, file.tags))))
    return wheels


def _known_tags(context: Context) -> dict[str, None]:
    return context.workspace.once(("wheel tags", context.config.builder, context.engine.name), dict)


def learn_tags(context: Context, toolchain: Image) -> None:
    """Ask the toolchain which wheels it can install. From then on, a wheel has to fit its Python too."""
    _known_tags(context).update(dict.fromkeys(wheel_tags(context, toolchain)))


def fits(context: Context, tags: Collection[str]) -> bool:
    """Tell whether a wheel with these tags can be installed. Before `learn_tags`, only system and processor count."""
    from packaging.tags import platform_tags

    if known := _known_tags(context):
        return any(tag in known for tag in tags)
    systems = {tag.rpartition("-")[2] for tag in tags}
    if not context.engine.runs_images:
        return not systems.isdisjoint({"any", *platform_tags()})
    machine = (context.config.platform.toolchain.architecture or platform.machine()).lower()
    on_linux = rf"any|(many)?linux\w*_{re.escape(_MACHINES.get(machine, machine))}"
    return any(re.fullmatch(on_linux, system) for system in systems)


def _for_others(context: Context, tags: Collection[str]) -> str:
    """Word what a wheel that does not fit is for."""
    own = next(iter(_known_tags(context)), None)
    more = " and more" if len(tags) > 6 else ""
    return f"for {', '.join(sorted(tags)[:6])}{more}, not for {own or 'this platform'}"


def check_fits(context: Context, file: Path) -> None:
    """Refuse a wheel that the platform cannot install."""
    from packaging.utils import parse_wheel_filename

    tags = {str(tag) for tag in parse_wheel_filename(file.name)[3]}
    if not fits(context, tags):
        raise UsageError(f"{file.name} is {_for_others(context, tags)}.", "Name another wheel, or another --platform.")


def published_versions(context: Context) -> dict[date, str]:
    """Map each night to the version of its wheel that the platform can install. Of several, the last listed counts."""
    wheels = _wheels_in(context, index_address(context))
    return {wheel.night: wheel.version for wheel in wheels if fits(context, wheel.tags)}


def nightly_version(context: Context, night: date) -> str:
    """Return the version of that night's wheel, never an older one. If there is none, the error says why."""
    index = index_address(context, night.isoformat())
    versions = published_versions(context)
    if night not in versions:
        cause = f"{shown_url(index)} has no wheel of torch for {night}."
        if others := {tag for wheel in _wheels_in(context, index) if wheel.night == night for tag in wheel.tags}:
            cause = f"The wheels of {night} in {shown_url(index)} are {_for_others(context, others)}."
        raise InfraError(cause, _why_not(night, sorted(versions)))
    return versions[night]


def index_lacks(context: Context, project: str) -> bool:
    """Tell whether the platform's index of wheels has no page for this project."""
    return lacks_project(downloader(context, _FIX), index_address(context), project)


def _why_not(night: date, others: list[date]) -> str:
    """Explain a missing night from the nights that the index has."""
    if not others:
        return "It holds no nightly wheels of torch for this platform. Check wheel.index."
    oldest, newest = others[0], others[-1]
    if newest < night - _STALE_AFTER:
        return f"Its newest is of {newest}, so it seems to be retired. Point wheel.index at a current one."
    if night < oldest:
        return f"Its oldest is of {oldest}, so that night's has expired or never existed. Name a later one with --sha."
    if night < newest:
        return "It has later ones, so that night's failed to build. Name another night with --sha."
    return "It may have failed to build, or not be out yet. Try later, or name another night with --sha."
