"""Keep a step's output outside its run's folder, which is published, until the secrets in it are masked."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrepro.util.masking import Mask
from torchrepro.util.state import write_atomically

_FOLDER = "unmasked"


@dataclass(frozen=True)
class Unmasked:
    """The private folder for one step's unmasked log and reports. It is inside a lease's folder."""

    path: Path

    @classmethod
    def of(cls, lease: Path, run_id: str, label: str) -> "Unmasked":
        return cls(lease / _FOLDER / run_id / label)

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def reports(self) -> Path:
        return self.path / "reports"

    @property
    def _secrets(self) -> Path:
        return self.path / "secrets.json"

    def prepare(self, reports: Path, mask: Mask) -> None:
        """Create the folder. The secrets are saved in it, since whoever cleans up after a kill may lack them."""
        write_atomically(self._secrets, json.dumps(mask.secrets).encode())
        self.reports.mkdir(exist_ok=True)
        if reports.is_dir():  # With the folders that the step expects.
            shutil.copytree(reports, self.reports, dirs_exist_ok=True)

    def copy_masked(self, reports: Path) -> None:
        """Copy the step's reports into `reports` with their secrets masked. A second call does nothing."""
        if not self._secrets.exists():
            return
        mask = Mask(json.loads(self._secrets.read_bytes()))
        remove_links(self.reports)
        for path in self.reports.rglob("*"):
            copy = reports / mask.tokens(bytes(path.relative_to(self.reports))).decode(errors="replace")
            if path.is_file():
                with suppress(PermissionError):  # It is another user's, and so of no use to us.
                    content = mask.file(path.name, path.read_bytes())
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(content)
                    shutil.copystat(path, copy)  # Their times order the reports.
        self._secrets.unlink()
        shutil.rmtree(self.reports, ignore_errors=True)


def copy_all_masked(lease: Path, run: Path) -> None:
    """Copy the masked reports of every step into a run whose process was killed."""
    for folder in (lease / _FOLDER / run.name).glob("*/"):
        Unmasked(folder).copy_masked(run / "reports" / folder.name)
    remove_links(run / "reports")


def remove_links(folder: Path) -> None:
    """Remove links and pipes. A test could leave one to a host file, which the artifact upload would read."""
    for path in list(folder.rglob("*")):
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            with suppress(OSError):
                path.unlink()
