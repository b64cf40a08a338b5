"""Published wheels: find the one for a commit, or the commit of one."""

import re
import shutil
import zipfile
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from torchrepro.engine.base import Image
from torchrepro.images.compile import Compiler
from torchrepro.images.labels import ASSERTED_LABEL, RECIPE_LABEL
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials
from torchrepro.workspace.commit import requested_commit, settle_commit
from torchrepro.workspace.context import Context

_MAX_LISTING = 2**26
_MAX_WHEEL = 2**34
_STALE_AFTER = timedelta(days=7)


@dataclass(frozen=True)
class Wheel:
    name: str  # A file's, or a version on the index.
    commits: tuple[str, ...]  # What its torch may say that it is. Empty if only the user vouches for it.
    files: tuple[Path, ...] = ()


def _download(context: Context, url: str, file: Path | None = None) -> bytes | None:
    """None if the server has no such thing."""
    import requests

    from torchrepro.util import web

    bundle = context.config.platform.ca_bundle
    verify = str(user_path(context.workspace.cwd, bundle)) if bundle else True
    try:
        with web.session().get(url, timeout=60, stream=True, verify=verify) as response:
            if response.status_code == 404:
                return None
            response.raise_for_status()
            if file is None:
                return web.read_at_most(response, _MAX_LISTING)
            web.save_at_most(response, file, _MAX_WHEEL)
            return b""
    except requests.RequestException as error:
        shown = without_credentials(url).partition("?")[0]
        raise InfraError(
            f"Cannot fetch {shown} ({type(error).__name__}).", "Check the network and the address."
        ) from None


def _files(context: Context, given: str) -> list[Path]:
    """The wheel of torch first."""
    if given.startswith(("http://", "https://")):
        file = context.lease.scratch / Path(unquote(urlsplit(given).path)).name
        if file.suffix != ".whl" or _download(context, given, file) is None:
            raise UsageError(f"{without_credentials(given).partition('?')[0]} is not a wheel.", "Check the address.")
        return [file]
    path = user_path(context.workspace.cwd, given)
    found = sorted(path.rglob("*.whl")) if path.is_dir() else [path] * path.is_file()
    torch = [file for file in found if file.match("torch-*.whl")]
    if len(torch) != 1:
        raise UsageError(f"{path} has {len(torch)} wheels of torch, not one.", "Name a torch-*.whl, or its folder.")
    return [*torch, *(file for file in found if file not in torch)]


def _own_commit(file: Path) -> str | None:
    try:
        with zipfile.ZipFile(file) as archive, archive.open("torch/version.py") as version:
            match = re.search(rb"""git_version\b.*?["']([0-9a-f]{40})["']""", version.read(2**16))
    except (zipfile.BadZipFile, KeyError):
        raise UsageError(f"{file.name} is cut off, or is not a wheel of torch.", "Fetch it again.") from None
    return match[1].decode() if match else None


def given_wheel(context: Context, given: str) -> Wheel:
    """--wheel, which also settles the commit: the tests must be the wheel's own."""
    asked = context.options.sha
    files = _files(context, given)
    own, source = _own_commit(files[0]), None
    try:
        source = context.mirror.resolve(own) if own else None
    except UsageError:
        if not asked:
            raise
    if source is None:
        if not asked:
            raise UsageError(f"{files[0].name} does not say which commit it is of.", "Say so, with --sha.")
        context.progress.warn(f"Nothing shows that {files[0].name} is of {asked}; that is taken on your word.")
    elif asked and requested_commit(context) != source:
        raise UsageError(f"{files[0].name} is of commit {source[:12]}, not {asked}.", "Leave out --sha.")
    settle_commit(context, source or requested_commit(context))
    return Wheel(files[0].name, (own,) if own and source else (), tuple(files))


def published_wheel(context: Context, sha: str) -> Wheel:
    """The wheel of the night that was cut from `sha`, and never an older one."""
    settings = context.config.platform.wheel
    assert settings
    nights = [night for night in context.mirror.nightlies() if night.source == sha]
    if not nights:
        raise UsageError(f"No nightly was cut from {sha[:12]}, so it has no published wheel.", "Name one with --wheel.")
    listing = unquote((_download(context, f"{settings.index.rstrip('/')}/torch/") or b"").decode(errors="replace"))
    versions = re.findall(rf"\btorch-([0-9.]+\.dev{nights[0].date.replace('-', '')}(?:\+[\w.]+)?)-", listing)
    if not versions:
        raise InfraError(f"{settings.index} has no wheel of torch for {nights[0].date}.", _why(listing, nights[0].date))
    return Wheel(versions[-1], (*(night.commit for night in nights), sha))


def _why(listing: str, night: str) -> str:
    """What the index's other nights say about a missing one."""
    days = sorted("-".join(day) for day in re.findall(r"\btorch-[0-9.]+\.dev(\d{4})(\d\d)(\d\d)\b", listing))
    if not days:
        return "It holds no nightly wheels of torch at all. Check wheel.index."
    if days[-1] < str(date.fromisoformat(night) - _STALE_AFTER):
        return f"Its newest is of {days[-1]}, so it seems to be no longer fed. Point wheel.index at a current one."
    if night < days[0]:
        return f"Its oldest is of {days[0]}, so that night's has expired or never existed. Name a later one with --sha."
    if night < days[-1]:
        return "It has later ones, so that night's failed to build. Name another night with --sha."
    return "It may have failed to build, or not be out yet. Try later, or name another night with --sha."


def install_options(context: Context, version: str | None) -> list[str]:
    settings = context.config.platform.wheel
    if settings is None:  # A platform that compiles has torch's dependencies in its toolchain.
        return []
    extras = f"[{','.join(settings.extras)}]" if settings.extras else ""
    return [f"--index={settings.index}", *([f"--requirement=torch{extras}=={version}"] if version else [])]


def install_wheel(compiler: Compiler, sha: str, wheel: Wheel) -> Image | None:
    compiler.check_out(sha, submodules=False)
    for file in wheel.files:
        shutil.copyfile(file, compiler.out / file.name)
    options = install_options(compiler.context, None if wheel.files else wheel.name)
    labels = {
        RECIPE_LABEL: f"wheel-{quote(wheel.name, '')}",
        ASSERTED_LABEL: str(not wheel.commits).lower(),
    }
    return compiler.assemble(sha, wheel.commits, labels, *options)
