"""Refuse a contradiction between what was asked for and what would be tested.

A version's name can state a commit, a version and an accelerator. So can a platform, an image and a wheel. Wherever two
of them state the same thing they must agree. What one leaves unsaid contradicts nothing: conda's torch names no commit,
so --sha is accepted, and the record says that the commit is unverified.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from torchrepro.config.schema import Platform
from torchrepro.options.revision import Revision, parse_revision
from torchrepro.util.errors import UsageError
from torchrepro.util.text import without_credentials
from torchrepro.workspace.context import Context

PLACEHOLDERS = {"{cuda}": "CUDA", "{rocm}": "ROCm"}  # A wheel.index that ends in one follows upstream's versions.
_KIND_OF_VENDOR = {"nvidia": "CUDA", "amd": "ROCm"}


class Accelerator(NamedTuple):
    """What a torch is built for, such as CUDA 13.0."""

    kind: str  # CPU, CUDA, ROCm or XPU.
    version: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.version}".strip()

    @property
    def variant(self) -> str:
        """Its name after the + of a version and at the end of an index's address, such as cu130."""
        return f"cu{self.version.replace('.', '')}" if self.kind == "CUDA" else f"{self.kind.lower()}{self.version}"

    def agrees_with(self, other: "Accelerator") -> bool:
        """Compare the kinds, and the versions as far as both go: CUDA 13 agrees with CUDA 13.0."""
        parts = zip(re.findall(r"\d+", self.version), re.findall(r"\d+", other.version), strict=False)
        return self.kind == other.kind and all(one == two for one, two in parts)


class Torch(Struct, frozen=True):
    """What an installed torch or a wheel says of itself, in torch/version.py."""

    version: str | None = None
    commit: str | None = None
    cuda: str | None = None
    hip: str | None = None

    @property
    def accelerator(self) -> Accelerator | None:
        """What it is built for. ROCm's version comes only from the part after the +, since HIP's is another."""
        if named := accelerator_named(self.version or ""):
            return named
        if self.cuda:
            return Accelerator("CUDA", self.cuda)
        if self.hip:
            return Accelerator("ROCm")
        return Accelerator("CPU") if self.version else None


def _accelerator_of_variant(variant: str) -> Accelerator | None:
    if cuda := re.match(r"cu(\d+)(\d)\b", variant):
        return Accelerator("CUDA", f"{cuda[1]}.{cuda[2]}")
    if rocm := re.match(r"rocm(\d+\.\d+(\.\d+)?)", variant):
        return Accelerator("ROCm", rocm[1])
    if plain := re.match(r"[cx]pu\b", variant):
        return Accelerator(plain[0].upper())
    return None


def accelerator_named(name: str) -> Accelerator | None:
    """Read the accelerator from the part after the + of a version, or of a wheel's name."""
    return _accelerator_of_variant((parse_revision(name) or Revision()).local)


def stated_accelerator(platform: Platform) -> Accelerator | None:
    """Return the accelerator that the platform's own torch is built for, if its config says."""
    folder = platform.wheel.index.rstrip("/").rpartition("/")[2] if platform.wheel else ""
    if named := _accelerator_of_variant(folder):
        return named
    cuda, hip = (platform.build.expect.get(name, "None") for name in ("cuda", "hip"))
    if cuda != "None":
        return Accelerator("CUDA", "" if "|" in cuda else cuda)
    if hip != "None":
        return Accelerator("ROCm", platform.toolchain.args.get("ROCM_VERSION", ""))
    return Accelerator(PLACEHOLDERS[folder]) if folder in PLACEHOLDERS else None


def _chosen(context: Context) -> dict[str, Accelerator]:
    return context.workspace.once("accelerator of each builder", dict)


def chosen_accelerator(context: Context) -> Accelerator | None:
    """Return the accelerator that this invocation has chosen for the {cuda} or {rocm} in wheel.index, if any."""
    return _chosen(context).get(context.config.builder)


def choose_accelerator(context: Context, find: Callable[[], Accelerator | None]) -> Accelerator | None:
    """Choose the accelerator for the {cuda} or {rocm} in wheel.index. Returns None if the index is a fixed one.

    The first choice stands, so that all the wheels of a command come from one index.
    """
    wheels = context.config.platform.wheel
    is_open = wheels and wheels.index.rstrip("/").endswith(tuple(PLACEHOLDERS))
    found = find() if is_open and not chosen_accelerator(context) else None
    if found:
        _chosen(context)[context.config.builder] = found
    return chosen_accelerator(context)


def check_name(context: Context, name: str) -> None:
    """Refuse a version for another accelerator than the platform's. With --image, `check_torch` compares instead."""
    asked = accelerator_named(name)
    if asked is None or context.options.image:
        return
    platform = context.config.platform
    own = chosen_accelerator(context) or stated_accelerator(platform)
    if own is None and asked.kind != "CPU":
        kind = _KIND_OF_VENDOR.get(platform.gpu.vendor, asked.kind) if platform.gpu else "CPU"
        own = Accelerator(kind)
    if own and not asked.agrees_with(own):
        fix = "Name another --platform" + ("." if ".whl" in name else ", or drop the version's +suffix.")
        raise UsageError(
            f"{without_credentials(name)} is for {asked}, and the platform {context.config.name} for {own}.", fix
        )
    choose_accelerator(context, lambda: asked)


def check_torch(context: Context, what: str, torch: Torch, name: str | None, sha: str | None) -> None:
    """Refuse a user's image or wheel that contradicts the platform or the version `name`, whose commit is `sha`."""
    own, needed = torch.accelerator, stated_accelerator(context.config.platform)
    if own and needed and needed.kind not in ("CPU", own.kind):  # Any torch runs on a CPU.
        example = "" if own.kind == "XPU" else f", such as {own.kind.lower()}"  # No shipped platform is for XPU.
        raise UsageError(
            f"{what} is for {own}, and the platform {context.config.name} for {needed}.",
            f"Name another --platform{example}.",
        )
    found = _contradiction(context, torch, name, sha) if name and sha else None
    if found:
        raise UsageError(f"{what} {found}.", "Name the version that it is, or another image or wheel.")


def _contradiction(context: Context, torch: Torch, name: str, sha: str) -> str | None:
    """Say how this torch differs from the version that was named, as the end of a sentence. None if it does not."""
    asked, own = (parse_revision(text) or Revision() for text in (name, torch.version or ""))
    wanted = accelerator_named(name)
    if wanted and torch.accelerator and not wanted.agrees_with(torch.accelerator):
        return f"is for {torch.accelerator}, not {wanted}"
    commit = torch.commit or own.commit
    is_of_commit = bool(commit) and is_commit(context, commit, sha)
    nights = {revision.night.replace("-", "") for revision in (asked, own)}
    # With ~ or ^, or as a prefix that only looks like a date, the name says nothing of the version.
    is_named_by_version = not re.search("[~^]", name) and not (is_of_commit and re.fullmatch("[0-9a-f]+", name))
    if is_named_by_version and "" not in nights and len(nights) > 1:
        return f"is torch {torch.version}, not the night of {asked.night}"
    # A release's wheels are not always built from the very commit that gets its tag.
    if is_of_commit or (is_named_by_version and asked.release and asked.release == own.release):
        return None
    if commit:
        return f"is of commit {commit[:12]}, not {sha[:12]}"
    if is_named_by_version and asked.version and own.version and asked.full_version != own.full_version:
        return f"is torch {torch.version}, not {asked.full_version}"
    if is_named_by_version and asked.night and own.release:
        return f"is torch {torch.version}, not the night of {asked.night}"
    return None


def is_commit(context: Context, own: str | None, sha: str) -> bool:
    """Tell whether a torch that reports the commit `own` is of `sha`. A nightly wheel reports its nightly commit."""
    if not own:
        return False
    if sha.startswith(own):
        return True
    with suppress(UsageError):  # The upstream does not have it.
        return context.mirror.resolve(own) == sha
    return False
