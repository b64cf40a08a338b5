"""Send the edits of --src. The job asks once it knows its image, so only the files that differ from that are sent."""

import json
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from torchrepro.model.progress import Progress
from torchrepro.ssh.connection import Connection
from torchrepro.ssh.trees import SentTree
from torchrepro.upstream.edits import Edits, ImageSources, find_edits
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.state import write_atomically

_PATIENCE = 60


def answer_question(connection: Connection, sources: Sequence[Path], question: dict[str, Any]) -> dict[str, Any]:
    """Find and send the edits that a job asks for, on the user's machine. Only a folder that --src names is read."""
    source = next((path for path in sources if str(path) == question["source"]), None)
    if source is None:
        return {"error": f"The run needs your edits.\nAdd --src {shlex.quote(question['source'])}."}
    try:
        edits = find_edits(source, msgspec.convert(question["image"], ImageSources))
    except (TorchreproError, OSError) as error:
        return {"error": str(error)}
    tree = SentTree({path: content for path, content in edits.files.items() if content is not None})
    if connection.call("missing_trees", [tree.name]):
        tree.send(connection)
    files = {path: content is not None for path, content in edits.files.items()}
    return {"tree": f"{connection.facts.trees}/{tree.name}", "files": files, "native": list(edits.native)}


@dataclass
class EditsAsker:
    """Ask the user's machine for the edits. On the other host, this takes the place of `find_edits`."""

    job: Path
    progress: Progress
    asked: int = 0

    def __call__(self, source: Path, image: ImageSources) -> Edits:
        question = {"source": str(source), "image": msgspec.to_builtins(image)}
        write_atomically(self.job / f"question-{self.asked}.json", json.dumps(question).encode())
        answer, deadline = self.job / f"answer-{self.asked}.json", time.monotonic() + _PATIENCE
        self.asked += 1
        while not answer.exists():
            if time.monotonic() > deadline:
                self.progress.say("Waiting for the edits of --src, which come while the command is attached.")
                deadline = float("inf")
            time.sleep(0.02)
        found = json.loads(answer.read_bytes())
        if "error" in found:
            raise UsageError(found["error"])
        files = {
            path: Path(found["tree"], path).read_bytes() if is_kept else None
            for path, is_kept in found["files"].items()
        }
        return Edits(files, tuple(found["native"]))
