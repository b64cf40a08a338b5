"""Run the helper scripts of docker/scripts inside an image."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import HostPython, Image, Placement
from torchrepro.engine.packaged import PYTHON_LABEL
from torchrepro.images.labels import COMMIT_LABEL
from torchrepro.model.plan import Mount, Needs, Step, StepKind, Volume
from torchrepro.results.logscan import Log
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.process import Watch
from torchrepro.workspace.context import Context

SCRIPTS_MOUNT = Mount("scripts", "/torchrepro/scripts")
_MAX_ANSWER = 2**25
_MAX_COMPLAINT = 2000


@dataclass(frozen=True)
class Script:
    """A helper script that runs outside any record, and the error to raise when it fails."""

    file: str
    failure: str  # It may name the {image}.
    fix: str = ""
    error: type[TorchreproError] = InfraError
    kind: StepKind = "verify"  # This decides what it gets of the network's settings.
    timeout: int = 600
    is_for_toolchain: bool = False


def script_step(
    file: str, kind: StepKind, image: str, arguments: Sequence[str], needs: Needs, has_python: bool = True
) -> Step:
    """Make the step that runs a script. `has_python` is true of our own images. In others Python is searched for."""
    folder = SCRIPTS_MOUNT.target
    python = ("python",) if has_python else ("sh", f"{folder}/find_python.sh")
    needs = replace(needs, mounts=(SCRIPTS_MOUNT, *needs.mounts))
    return Step(name=file, kind=kind, image=image, argv=(*python, f"{folder}/{file}", *arguments), needs=needs)


def script_placement(context: Context, purpose: str, volumes: Mapping[Volume, Path], keep: bool = False) -> Placement:
    """Place a script's step in a container of its own, with the scripts mounted."""
    scripts = SCRIPTS if context.options.dry_run else context.workspace.scripts  # A dry run copies nothing.
    name = context.workspace.container_name(purpose)
    return Placement(name, context.lease.owner, {"scripts": scripts, **volumes}, keep=keep)


def run_script(
    context: Context,
    image: Image,
    script: Script,
    *arguments: str,
    mounts: Mapping[Mount, Path] | None = None,
    keep: bool = False,
    secrets: Mapping[str, str] | None = None,
    python: HostPython | None = None,
) -> tuple[Placement, str]:
    """Run a script, and return its placement and the last line that it printed.

    With `keep` the container stays, so that it can be made into an image.
    """
    mounts, secrets = mounts or {}, secrets or {}
    needs = Needs(timeout=script.timeout, mounts=tuple(mounts))
    is_ours = COMMIT_LABEL in image.labels or PYTHON_LABEL in image.labels or script.is_for_toolchain
    step = script_step(script.file, script.kind, image.id, arguments, needs, has_python=is_ours)
    volumes = {mount.volume: path for mount, path in mounts.items()}
    placement = script_placement(context, Path(script.file).stem, volumes, keep)
    placement = dataclasses.replace(placement, given_secrets=secrets, python=python)
    log = context.lease.scratch / f"{placement.name}.log"
    watch = Watch(log, secrets=[*context.network.logins, *secrets.values()])
    code = context.prepare_engine().run(step, placement, watch)
    with log.open("rb") as file:
        if code == 0:
            return placement, Log(file).tail(_MAX_ANSWER).rpartition("\n")[2]
        tail = Log(file).tail(_MAX_COMPLAINT)
    fault = context.engine.fault(code or 0, tail)
    if fault or code is None or code > 128:
        in_time = " in time" if code is None else ""
        raise InfraError(f"Cannot run {script.file} in the image {image.id[:12]}{in_time}.", fault or tail)
    raise script.error(f"{script.failure.format(image=image.id[:12])}:\n{tail}", script.fix)
