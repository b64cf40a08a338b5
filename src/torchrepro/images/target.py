"""Run one part of a commit's build in the kept tree, with no image: mostly, compile the one object that failed.

Moving the tree to a commit takes seconds, and outdates whatever depends on the files that move. So once the tree is
ready for an object, a commit that differs only in edits of C++ or CUDA is compiled with those files mounted over it.
That leaves the tree as it is, and lets several commits be compiled side by side.

A tree with the objects of another toolchain is not touched. The work is then done in one that ends with the command.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.images.build_folders import TREE_STATE, build_folder
from torchrepro.images.compile import Compiler, Placed
from torchrepro.images.patched import patch_contents
from torchrepro.images.scripts import script_placement, script_step
from torchrepro.model.plan import CHECKOUT, Mount, Needs, StepKind, Volume
from torchrepro.results.build_failure import BuildFailure, Part, Stage, has_error
from torchrepro.results.logscan import Log
from torchrepro.runner.parallel import on_threads
from torchrepro.upstream.buildinputs import HIPIFY_SCRIPT, is_build_input, is_native_edit
from torchrepro.upstream.checkout import check_out, commit_edits
from torchrepro.util.cache import read_json
from torchrepro.util.errors import InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import require_space
from torchrepro.workspace.context import Context
from torchrepro.workspace.secrets import secrets_for

HEADERS = (".h", ".hpp", ".cuh")
_SOURCE = Mount("source", "/torchrepro/source")
_OUT = Mount("out", "/torchrepro/out", writable=True)
_CACHE = Mount("cache", "/torchrepro/cache", writable=True)
_TREE = Mount("tree", CHECKOUT, writable=True)
_READY = "target.json"
_MAX_MOUNTED = 300
_MOUNTABLE = re.compile(r"[\w./+-]+", re.ASCII)


class _Ready(Struct):
    """What ninja says of a target. With neither field set, it has been built."""

    command: str = ""
    is_absent: bool = False


@dataclass(frozen=True)
class Ending:
    """How one run of a part of the build ended."""

    failure: BuildFailure | None = None
    log: Path | None = None
    is_absent: bool = False  # The commit has no such target.

    def has(self, error: str) -> bool:
        if not (self.failure and self.log):
            return False
        with self.log.open("rb") as file:
            return has_error(error, self.failure.error, Log(file))


class TargetSteps(Compiler):
    """Makes the steps that run docker/scripts/target.py."""

    @cached_property
    def scratch(self) -> Path:
        return self.context.lease.scratch / f"target-{self.recorder.record.id}"

    @cached_property
    def uses_kept_tree(self) -> bool:
        return self.is_warm() or not (build_folder(self.context) / "cache" / TREE_STATE).exists()

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    @property
    def _memory(self) -> int | None:
        return self.context.options.memory or self.context.config.platform.limits.memory

    @cached_property
    def lanes(self) -> int:
        """How many compilers may run at once."""
        jobs = self._compile_env(self._memory)["MAX_JOBS"]
        return self.context.options.parallel or (max(int(jobs), 1) if jobs.isdecimal() else 1)

    @cached_property
    def folders(self) -> dict[Volume, Path]:
        volumes = self._volumes()
        tree = volumes["tree"] if self.uses_kept_tree else self.scratch / "tree"
        return {**volumes, "tree": tree, "input": self.scratch / "files"}

    def bring(self, sha: str) -> None:
        """Check a commit out, for the next step to move the tree to."""
        for folder in self.folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        require_space(self.folders["tree"], self.settings.free_space, "a build", "Free some space: `torchrepro gc`.")
        check_out(self.folders["source"], self.context.mirror.url, sha)
        if changes := patch_contents(self.context, sha):
            commit_edits(self.folders["source"], changes)

    def _add_script(
        self, name: str, kind: StepKind, script: Sequence[str], mounts: Sequence[Mount], env: Mapping[str, str]
    ) -> Placed:
        context, limits = self.context, self.context.config.platform.limits
        needs = Needs(
            timeout=self.settings.timeout, pids=limits.pids, memory=self._memory, swap=limits.swap, mounts=tuple(mounts)
        )
        step = replace(script_step(script[0], kind, self.toolchain, script[1:], needs), name=name, env=dict(env))
        placement = script_placement(context, kind, self.folders)
        placement = dataclasses.replace(placement, secrets=secrets_for(context, kind))
        index = self.recorder.add(step)
        self.recorder.show_as(index, context.engine.command(step, placement))
        return index, placement

    def add(self, name: str, arguments: Sequence[str], mounts: Sequence[Mount]) -> Placed:
        folders = [word for mount in mounts if not mount.file for word in (f"--{mount.volume}", mount.target)]
        script = ["target.py", *arguments, *folders]
        return self._add_script(name, "compile", script, mounts, self._compile_env(self._memory))

    def add_in_tree(self, name: str, stage: Stage, target: str = "") -> Placed:
        """Add the step that moves the tree to the checkout, and runs a stage there."""
        state = f"{(_CACHE if self.uses_kept_tree else _OUT).target}/{TREE_STATE}"
        arguments = [stage, f"--target={target}", "--state", state, "--key", self._tree_key]
        arguments += [f"--command={word}" for word in self.settings.command]
        arguments += [f"--incremental={word}" for word in self.settings.incremental]
        arguments += [f"--hipify={HIPIFY_SCRIPT}"] if self.context.config.platform.hipifies else []
        return self.add(name, arguments, (_SOURCE, _TREE, _CACHE, _OUT))

    def add_import(self, name: str) -> Placed:
        """Add the step that imports the unpacked wheel, as `verify` imports the installed one."""
        script = ["verify.py", *(f"{key}={value}" for key, value in self.settings.expect.items())]
        env = {"PYTHONPATH": f"{_OUT.target}/installed", "PYTHONDONTWRITEBYTECODE": "1"}
        return self._add_script(name, "verify", script, [_OUT], env)


@dataclass
class TargetBuilder:
    """Runs parts of the build on any commit. Hold the lock on the build folder for as long as it is in use."""

    steps: TargetSteps
    has_ninja: bool = False  # It has been seen to.
    inputs: set[str] = field(default_factory=set)  # The files that the compiler has read for the object.
    _checked_out: str | None = None
    _ready: tuple[str, Part, str] | None = (
        None  # The commit and the object that the tree is ready for, and its command.
    )
    _unpacked: str | None = None  # The commit of the unpacked wheel.
    _edits: dict[tuple[str, str], dict[str, str] | None] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return self.steps.context

    def build(self, part: Part, commits: Sequence[str], spares: Sequence[str] = ()) -> list[Ending]:
        """Run a part on each commit, starting them in this order. A fault of the host is raised.

        `spares` are commits that will probably be asked for next. They follow if they can all be run side by side.
        """
        endings: list[Ending] = []
        waiting: list[str] = []
        for sha in commits:
            ending = None
            if not self.context.patches.apply_to(sha):
                endings += self._compile(part, waiting)
                waiting, ending = [], Ending(BuildFailure(part, "--patch does not apply to it."))
            elif self._edits_for(part, sha) is None:
                endings += self._compile(part, waiting)
                waiting = []
                ending = self._import(sha) if part.stage == "import" else self._in_tree(part, sha)
            if ending:
                endings.append(ending)
            else:
                waiting.append(sha)
        if self.steps.lanes > 1 and all(self._edits_for(part, sha) is not None for sha in spares):
            waiting += spares
        return endings + self._compile(part, waiting)

    def is_ready_for(self, part: Part, sha: str) -> bool:
        """Prepare the tree for an object of a commit, and tell whether that can then be compiled on its own."""
        return part.is_object and self.context.patches.apply_to(sha) and self._in_tree(part, sha) is None

    def _bring(self, sha: str) -> None:
        if sha != self._checked_out:
            self._checked_out = None
            self.steps.bring(sha)
            self._checked_out = sha

    def _run(self, placed: Placed, stage: Stage) -> Ending:
        recorder = self.steps.recorder
        raise_if_cancelled()
        step = recorder.observe(*placed).record
        if step.outcome == "passed":
            return Ending()
        if step.outcome != "failed":
            raise InfraError(f"{step.name}: {step.message}")
        log = recorder.run.log(placed[0])
        with log.open("rb") as file:
            return Ending(BuildFailure.read(step.message, Log(file), stage), log)

    def _in_tree(self, part: Part, sha: str) -> Ending | None:
        """Move the tree and run a part in it. Returns None if the tree is now ready to compile the object."""
        self._ready = None
        self._bring(sha)
        (self.steps.out / _READY).unlink(missing_ok=True)
        verb = "prepare" if part.is_object and self.has_ninja else "configure" if part.stage == "configure" else "build"
        ending = self._run(self.steps.add_in_tree(f"{verb} {sha[:12]}", part.stage, part.target), part.stage)
        self._unpacked = sha if part.stage == "wheel" and not ending.failure else None
        ready = None if ending.failure else read_json(self.steps.out / _READY, _Ready)
        if ready is None:
            return ending
        self.has_ninja = True
        self._ready = (sha, part, ready.command) if ready.command else None
        return None if ready.command else Ending(is_absent=ready.is_absent)

    def _import(self, sha: str) -> Ending:
        """Import a commit's torch. Only one with other build inputs than the last needs a wheel of its own."""
        old = self._unpacked
        diff = self.context.patches.diff(old, sha) if old else {}
        if old is None or self.context.build_inputs(old, sha).among(diff, old, sha):
            ending = self._in_tree(Part("wheel"), sha)
            if ending and ending.failure:
                return ending
        elif files := [f"--file={path}" for path in diff if path.startswith("torch/")]:
            self._bring(sha)
            self._unpacked = None
            copied = self._run(self.steps.add(f"copy {sha[:12]}", ["python", *files], (_SOURCE, _OUT)), "wheel")
            if copied.failure:
                raise InfraError(f"Copying the Python of {sha[:12]}: {copied.failure.error}")
            self._unpacked = sha
        return self._run(self.steps.add_import(f"import {sha[:12]}"), "import")

    def _edits_for(self, part: Part, sha: str) -> dict[str, str] | None:
        """Map each path to the blob to mount over it, to compile a commit's object. None if the tree has to move."""
        if self._ready is None or self._ready[1] != part or not self.context.patches.apply_to(sha):
            return None
        at, _, command = self._ready
        if (at, sha) not in self._edits:
            self._edits[at, sha] = {} if at == sha else self._find_edits(at, sha, "pch" in command)
        return self._edits[at, sha]

    def _find_edits(self, at: str, sha: str, has_precompiled_header: bool) -> dict[str, str] | None:
        context = self.context
        if not context.engine.isolated or context.config.platform.hipifies:
            return None
        diff = {path: change for path, change in context.patches.diff(at, sha).items() if is_build_input(path)}
        if len(diff) > _MAX_MOUNTED or (has_precompiled_header and any(path.endswith(HEADERS) for path in diff)):
            return None
        if not all(is_native_edit(path, change) and _MOUNTABLE.fullmatch(path) for path, change in diff.items()):
            return None
        edits = {path: change.after for path, change in diff.items() if change.after}
        for blob, content in context.mirror.blobs(list(edits.values())).items():
            (self.steps.folders["input"] / blob).write_bytes(content)
        return edits

    def _compile(self, part: Part, commits: Sequence[str]) -> list[Ending]:
        """Compile the object for each of these commits, on the tree as it stands."""
        if not commits:
            return []
        steps, progress, placed = self.steps, self.context.progress, []
        lists = [f"inputs-{number}.json" for number in range(len(commits))]
        for sha, listed in zip(commits, lists, strict=True):
            edits = (self._edits_for(part, sha) or {}).items()
            mounts = [Mount("tree", CHECKOUT), _OUT, *(Mount("input", f"{CHECKOUT}/{p}", file=b) for p, b in edits)]
            arguments = ["object", f"--target={part.target}", f"--inputs={listed}"]
            placed.append(steps.add(f"compile {sha[:12]}", arguments, mounts))
        progress.side_by_side = min(steps.lanes, len(placed)) > 1
        try:
            futures = on_threads([partial(self._run, one, "target") for one in placed], steps.lanes)
        finally:
            progress.side_by_side = False
        endings = [future.result() for future in futures]
        for listed in lists:
            self.inputs.update(read_json(steps.out / listed, list[str]) or ())
        return endings
