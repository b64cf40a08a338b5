"""Open the runs in this host's state folder."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchrepro.engine.lease import is_alive
from torchrepro.model.record import Record
from torchrepro.model.run import Origin, Run
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import Home


def open_local(home: Home, folder: Path) -> Run:
    """Open a run of this host. One that says `running` though its process is dead reads as cancelled."""
    run = Run.open(folder, Origin.OWN)
    if run.record.conclusion == Conclusion.RUNNING and not _is_alive(home, run.record.id):
        run = Run.open(folder, Origin.OWN)  # It may have ended since we read it.
        if run.record.conclusion == Conclusion.RUNNING:
            run.record.cancel_as_killed()
    return run


def _is_alive(home: Home, run_id: str) -> bool:
    return any(is_alive(marker.parent) for marker in (home.state / "live").glob(f"*/run-{run_id}"))


def may_belong_with(damaged: Path, records: Sequence[Record]) -> bool:
    """Whether a damaged run may be one of these: it is of their group, or came later and may be of their commit."""
    head = ""
    with suppress(OSError), (damaged / "run.json").open("rb") as file:
        head = file.read(4096).decode(errors="replace")
    known = dict(re.findall(r'"(group|sha)": *"([\w-]+)"', head))
    return any(
        known.get("group") == record.group or (damaged.name > record.id and known.get("sha", record.sha) == record.sha)
        for record in records
    )
