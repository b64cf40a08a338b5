"""Make a commit image from a wheel of torch: one that the user gives, or the one that was published that night."""

import re
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torchrepro.engine.base import Image
from torchrepro.images.compile import BuildSource
from torchrepro.images.labels import RECIPE_LABEL, UNVERIFIED_LABEL, recipe_label
from torchrepro.images.wheel_index import check_fits, index_address, is_torch_wheel, learn_tags, nightly_version
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.web import NotFound, is_url, shown_url
from torchrepro.workspace.agreement import Torch, check_name, check_torch, is_commit
from torchrepro.workspace.commit import requested_commit, requested_night, settle_commit
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import downloader

_MAX_WHEEL = 2**34
_FIX = "Check the network and the address."


@dataclass(frozen=True)
class Wheel:
    """The wheel of torch that a build installs."""

    name: str  # A file's, or a version on the index.
    commits: tuple[str, ...]  # The commits that its torch may report. Empty if its commit is unverified.
    files: tuple[Path, ...] = ()

    @property
    def pythons(self) -> list[str]:
        """The X.Y that a wheel file is for. It is empty for one that does not mind."""
        return [f"3.{minor}" for minor in re.findall(r"-cp3\d+-cp3(\d+)-", self.name)]


def _downloaded(context: Context, url: str) -> Path:
    file = context.lease.scratch / Path(unquote(urlsplit(url).path)).name
    if file.suffix == ".whl":
        with suppress(NotFound):
            downloader(context, _FIX).save(url, file, _MAX_WHEEL)
            return file
    raise UsageError(f"{shown_url(url)} is not a wheel.", "Check the address.")


def _files(context: Context, given: str) -> list[Path]:
    """Find the wheels that --wheel names, by a file, a folder or a URL. The wheel of torch comes first."""
    if is_url(given):
        return [_downloaded(context, given)]
    path = user_path(context.workspace.cwd, given)
    candidates = sorted(path.rglob("*.whl")) if path.is_dir() else [path]
    found = [file for file in candidates if file.is_file()]
    torch = list(filter(is_torch_wheel, found))
    if len(torch) != 1:
        raise UsageError(f"{path} has {len(torch)} wheels of torch, not one.", "Name a torch-*.whl, or its folder.")
    return [*torch, *(file for file in found if file not in torch)]


def local_wheel(context: Context, given: str) -> Path:
    """Find or download the one wheel of torch that a file's name or a URL stands for."""
    return _files(context, given)[0]


def torch_in(file: Path) -> Torch:
    """Read what a wheel's torch/version.py says."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open("torch/version.py") as version:
            text = version.read(2**16).decode(errors="replace")
    except (zipfile.BadZipFile, KeyError):
        raise UsageError(f"{file.name} is cut off, or is not a wheel of torch.", "Fetch it again.") from None
    values = dict(re.findall(r"""(?m)^(\w+)\b.*= *["'](.*)["']""", text))
    commit = FULL_ID.fullmatch(values.get("git_version", ""))
    return Torch(values.get("__version__"), commit[0] if commit else None, values.get("cuda"), values.get("hip"))


def given_wheel(context: Context, given: str) -> Wheel:
    """Fetch and check the wheel of --wheel. It also decides the commit, since the tests must be the wheel's own."""
    asked = context.options.sha
    files = _files(context, given)
    name, torch = files[0].name, torch_in(files[0])
    check_fits(context, files[0])
    check_name(context, name)
    if not (asked or torch.commit):
        raise UsageError(f"{name} does not say which commit it is of.", "Say so, with --sha.")
    sha = requested_commit(context) if asked else context.mirror.resolve(torch.commit or "")
    check_torch(context, name, torch, asked, sha)
    is_verified = is_commit(context, torch.commit, sha)
    if not is_verified:
        context.progress.warn(f"Nothing shows that {name} is of {sha[:12]}, so its commit is recorded as unverified.")
    settle_commit(context, sha)
    return Wheel(name, (torch.commit,) if torch.commit and is_verified else (), tuple(files))


def fitted(context: Context, wheel: Wheel, sha: str, toolchain: Image) -> Wheel:
    """Check or choose the wheel again for the toolchain's Python, which is known only once there is a toolchain."""
    learn_tags(context, toolchain)
    for file in wheel.files:
        check_fits(context, file)
    return wheel if wheel.files else published_wheel(context, sha)


def published_wheel(context: Context, sha: str) -> Wheel:
    """Find the wheel of the night that was cut from `sha`, never an older one.

    If two nights were cut from it, that is the one that --sha names, or else the newer.
    """
    nights = [night for night in context.mirror.nightlies() if night.source == sha]
    if not nights:
        raise UsageError(f"No nightly was cut from {sha[:12]}, so it has no published wheel.", "Name one with --wheel.")
    version = nightly_version(context, date.fromisoformat((requested_night(context) or nights[0]).date))
    return Wheel(version, (*(night.commit for night in nights), sha))


@dataclass(frozen=True)
class WheelImage(BuildSource):
    """The image that installing a wheel gives, with no compile."""

    wheel: Wheel

    cost = 40.0

    @property
    def key(self) -> str:
        return recipe_label("wheel", self.wheel.name)

    def add_steps(self) -> None:
        self.compiler.add_install(*self._install_options())
        self.compiler.add_verify(self.record.image.ref, self.wheel.commits)

    def obtain(self) -> Image:
        compiler, record, wheel = self.compiler, self.record, self.wheel
        record.notes.append(f"torch is the wheel {wheel.name}; nothing was compiled.")
        record.sha_unverified = not wheel.commits
        compiler.check_out(record.sha, submodules=False)
        for file in wheel.files:
            shutil.copyfile(file, compiler.out / file.name)
        labels = {RECIPE_LABEL: self.key, UNVERIFIED_LABEL: "false" if wheel.commits else "true"}
        return compiler.assemble(record.sha, wheel.commits, labels, *self._install_options())

    def _install_options(self) -> list[str]:
        published = self.context.config.platform.wheel
        if published is None:  # A platform that compiles has torch's dependencies in its toolchain.
            return []
        options = [f"--index={published.index if self.context.options.dry_run else index_address(self.context)}"]
        if not self.wheel.files:
            extras = f"[{','.join(published.extras)}]" if published.extras else ""
            options.append(f"--requirement=torch{extras}=={self.wheel.name}")
        return options
