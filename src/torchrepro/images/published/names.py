"""Tell what a value of --torch, --good or --bad stands for."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from torchrepro.model.record import TorchKind
from torchrepro.options.revision import Revision, parse_revision, split_ancestry
from torchrepro.options.values import image
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials
from torchrepro.util.web import is_url

FORMS = "a release such as 2.6.0, a night such as 2026-08-21, a wheel file, an image, or an environment's folder"


@dataclass(frozen=True)
class TorchName:
    """A PyTorch that needs no compile."""

    kind: TorchKind
    text: str  # For a command line. A path is absolute.
    revision: Revision = Revision()  # noqa: RUF009 - Of a release or a night. It is empty for the newest one.

    @property
    def is_published(self) -> bool:
        return self.kind in ("release", "nightly")

    @property
    def is_newest(self) -> bool:
        return self.is_published and self.revision == Revision()


NEWEST_RELEASE, NEWEST_NIGHT = TorchName("release", "latest"), TorchName("nightly", "nightly")


def python_in(folder: Path) -> Path | None:
    """Find the interpreter of a venv or a conda environment."""
    is_environment = (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()
    pythons = (folder / name for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    return next(filter(Path.exists, pythons), None) if is_environment else None


def _not_a_torch(path: Path) -> UsageError:
    cause = "is neither a wheel nor an environment with a working Python" if path.exists() else "does not exist"
    return UsageError(f"{path} {cause}.", "Name a torch-*.whl, or the top folder of a venv or conda environment.")


def _of_path(text: str, cwd: Path) -> TorchName | None:
    path = user_path(cwd, text)
    if path.suffix == ".whl" and path.is_file():
        return TorchName("wheel", str(path))
    # A venv's python is a link that leads out of it.
    folder = user_path(cwd, Path(text).parent).parent if path.name.startswith("python") and path.is_file() else path
    if python_in(folder):
        return TorchName("environment", str(folder))
    if text.startswith(("/", ".", "~")):
        raise _not_a_torch(path)
    return None


def read_name(text: str, cwd: Path) -> TorchName | None:
    """Read a name. Returns None for one that only git can know, such as a commit or a branch."""
    if is_url(text) and text.partition("#")[0].partition("?")[0].endswith(".whl"):
        return TorchName("wheel", text)
    revision = None if split_ancestry(text)[1] else parse_revision(text)
    is_version = revision and not text.endswith(".whl") and not text.startswith(("/", ".", "~"))
    if (not is_version or python_in(user_path(cwd, text))) and (found := _of_path(text, cwd)):
        return found
    if revision and revision.night:
        try:
            date.fromisoformat(revision.night)
        except ValueError:
            return None
        return TorchName("nightly", text, revision)
    if revision:
        return TorchName("release", text, revision) if revision.release and not revision.candidate else None
    if re.search(r"[:@]|\A[0-9a-f]{64}\Z", text):
        return TorchName("image", text)
    return {name.text: name for name in (NEWEST_RELEASE, NEWEST_NIGHT)}.get(text)


def torch_named(text: str, cwd: Path) -> TorchName:
    """Read the value of --torch, which is an image if it is nothing else."""
    if found := read_name(text, cwd):
        return found
    if "/" in text and (path := user_path(cwd, text)).exists():
        raise _not_a_torch(path)
    try:
        if not (parse_revision(text) or re.fullmatch(r"[\d.]+|[0-9a-f]{40}|main|.*\.whl", text)):
            return TorchName("image", image(text))
    except ValueError:
        pass
    raise UsageError(
        f"'{without_credentials(text)}' is not a PyTorch that exists already.", f"Name {FORMS}. A commit goes by --sha."
    )
