"""What one invocation shares: its request, config, engine, upstream and commit. Each is found when needed."""

import os
import re
import secrets
import shlex
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torchrepro.config.loader import DATA_ROOT, SCRIPTS, Config, load_config
from torchrepro.engine import facts
from torchrepro.engine.base import Engine
from torchrepro.engine.gpus import Allocation, Inventory, dry_run_inventory, take_inventory
from torchrepro.engine.host import HostEngine
from torchrepro.engine.lease import Lease, reap
from torchrepro.engine.network import Network, read_ca_bundle
from torchrepro.engine.podman import Podman
from torchrepro.engine.podman_line import Policy
from torchrepro.engine.registry import Registry
from torchrepro.model.plan import Needs, StepKind, Volume
from torchrepro.model.progress import Progress
from torchrepro.model.run import Run, new_run_id
from torchrepro.options.request import Request
from torchrepro.upstream.buildinputs import BuildInputs
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.state import Home
from torchrepro.util.units import plural
from torchrepro.workspace.actions import current_workflow_run

DEFAULT_PLATFORM = "cuda"
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://.+|[\w.-]+@[\w.-]+:.+")


def _actions_group() -> str | None:
    """The jobs of one workflow run belong together, and so do their later attempts."""
    return f"actions-{run.id}" if (run := current_workflow_run()) else None


@dataclass
class Context:
    request: Request
    progress: Progress
    home: Home
    lease: Lease
    group: str = field(default_factory=lambda: _actions_group() or new_run_id())
    commit: str | None = None  # Set by the first command that resolves it, so that later sessions agree.
    memo: dict[str, Any] = field(default_factory=dict)  # What higher layers have worked out for this commit.
    runs_a_strangers_steps: bool = False
    planned_here: bool = False  # A build or a selection came first, so tests are not a replay of somebody else's.
    foreign: bool = False  # A stranger's record named the platform, so the platform may not choose the host engine.

    @classmethod
    def start(cls, request: Request, progress: Progress) -> "Context":
        home = Home.from_environment(request.cwd)
        return cls(request, progress, home, Lease(home))

    def derive(self, **changes: Any) -> "Context":
        """For other options, within the same process."""
        return Context(replace(self.request, **changes), self.progress, self.home, self.lease, foreign=self.foreign)

    def for_run(self, run: Run) -> "Context":
        """On the run's platform. Only a run made on this host may also choose the engine, upstream and registry."""
        record, request = run.record, self.request
        if request.platform not in (None, record.platform):
            raise UsageError(f"Run {record.id} is of the platform {record.platform}.", "Leave out --platform.")
        changes: dict[str, Any] = {"platform": record.platform, "suite": record.suite, "sha": None}
        if run.is_own(self.home):
            changes["engine"] = request.engine or record.host.engine
            changes["upstream"] = request.upstream or record.upstream
            changes["registry"] = request.registry or record.registry
        elif not record.host.isolated and request.engine is None and request.image is None:
            self.progress.warn(f"Run {record.id} used the host engine, which only --engine host allows.")
        context = self.derive(**changes)
        context.foreign = not run.is_own(self.home)
        is_from_registry = run.path.parent == self.home.cache / "fetched" and run.path.name.startswith("run-")
        context.runs_a_strangers_steps = not (run.is_own(self.home) or is_from_registry)
        return context

    def pasteable(self, category: str, *flags: str) -> str:
        """The command that runs a category, as the workflows call it."""
        options = ["--platform", self.request.platform or DEFAULT_PLATFORM, *self.request.flags("suite"), *flags]
        session = category if category == "sanity" else f"tests-{category}"
        if category in ("cpu", "inductor", "sgpu", "mgpu", "sanity") and (DATA_ROOT / "noxfile.py").exists():
            return shlex.join(["scripts/nox", "-s", session, "--", *options])
        return shlex.join(
            ["torchrepro", *([category] if category == "sanity" else ["test", "--category", category]), *options]
        )

    def close(self) -> None:
        self.lease.release()

    @cached_property
    def config(self) -> Config:
        config = load_config(self.request.platform or DEFAULT_PLATFORM, self.request.config_dir, self.request.suite)
        return config.for_untrusted_code() if self.request.untrusted else config

    @cached_property
    def network(self) -> Network:
        platform = self.config.platform
        bundle = read_ca_bundle(user_path(self.request.cwd, platform.ca_bundle)) if platform.ca_bundle else b""
        return Network(bundle, platform.pip_index or "", self.home.cache / "ca", self.lease.path)

    def build_inputs(self, *commits: str) -> BuildInputs:
        """For changes between these commits, on this platform."""
        return BuildInputs.of(self.mirror, commits, self.config.platform.hipifies)

    def engine_named(self, name: str) -> Engine:
        platform = self.config.platform
        if name == "host":
            return HostEngine(self.home.cache / "host", platform.gpu.vendor if platform.gpu else None, self.network)
        return Podman(Policy(platform.gpu, platform.http_proxy, facts.is_rootless(), facts.has_selinux(), self.network))

    @cached_property
    def unchecked_engine(self) -> Engine:
        """The engine, unchecked: enough to print commands."""
        name = self.request.engine or ("podman" if self.foreign else self.config.platform.engine)
        if name == "host" and self.request.untrusted:
            raise UsageError("Untrusted code never runs on the host.", "Use a platform whose engine is podman.")
        return self.engine_named(name)

    @cached_property
    def engine_version(self) -> str:
        return self.unchecked_engine.version()

    @cached_property
    def engine(self) -> Engine:
        """The engine, known to be there, and cleared of what killed jobs left."""
        _ = self.engine_version
        for run_id in reap(self.home, self.engine_named):
            self.progress.warn(f"Cleared up after run {run_id}, whose torchrepro was killed.")
        self.lease.note_engine(self.unchecked_engine)
        return self.unchecked_engine

    @cached_property
    def upstream(self) -> str | None:
        given = self.request.upstream or self.config.platform.upstream
        if given is None or _REMOTE.fullmatch(given):
            return given
        return str(user_path(self.request.cwd, given))

    @cached_property
    def mirror(self) -> Mirror:
        if self.upstream is None:
            raise UsageError(f"The platform {self.config.name} names no upstream.", "Pass --upstream URL-OR-PATH.")
        path = Path(self.upstream)
        if not _REMOTE.fullmatch(self.upstream) and not ((path / ".git").exists() or (path / "objects").is_dir()):
            raise UsageError(f"{path} is not a git repository.", "Give --upstream a URL or a repository's top folder.")
        return Mirror(self.upstream, self.home, self.progress)

    @cached_property
    def registry(self) -> Registry | None:
        repository = self.request.registry or self.config.platform.registry
        if repository in (None, "none") or not self.unchecked_engine.isolated:
            return None
        return Registry(str(repository), lambda: self.lease.scratch, log_in=not self.request.untrusted)

    def registry_to_push_to(self) -> Registry:
        if self.registry is None:
            cause = "--push needs a registry." if self.unchecked_engine.isolated else "The host engine cannot push."
            raise UsageError(cause, "Pass --registry REPOSITORY and use podman, or leave out --push.")
        return self.registry

    @cached_property
    def gpus(self) -> Inventory:
        found = take_inventory(self.config.platform.gpu, self.request.gpus, os.environ)
        if self.request.dry_run and not found.installed and self.config.platform.gpu:
            self.progress.say("This host has no GPU, so the lines are for a host with eight.")
            return dry_run_inventory(self.request.gpus)
        return found

    def allocate(self, needs: Needs) -> Allocation:
        return self.gpus.allocate(needs) if needs.max_gpus else Allocation()

    def gpu_shortage(self, needed: int) -> str | None:
        if not needed or len(self.gpus.usable) >= needed:
            return None
        found = f"this host has {len(self.gpus.usable)} to give"
        return f"These tests need {plural(needed, 'GPU')}, and {found}. {self.gpus.remark}".strip()

    def secrets_for(self, kind: StepKind) -> tuple[str, ...]:
        """The variables that a step is given, of those that are set."""
        platform = self.config.platform
        names = {
            "toolchain": tuple(platform.toolchain.secrets.values()),
            "compile": platform.secrets.build,
            "tests": () if self.runs_a_strangers_steps else platform.secrets.tests,
        }
        return tuple(name for name in names.get(kind, ()) if os.environ.get(name))

    @cached_property
    def scripts(self) -> Path:
        """A copy to mount, because SELinux would relabel the user's own checkout."""
        return Path(shutil.copytree(SCRIPTS, self.lease.scratch / f"scripts-{secrets.token_hex(2)}"))

    @cached_property
    def suite_volumes(self) -> dict[Volume, Path]:
        """The cache that the suite's config grants. A pull request must not fill the nightly's."""
        external = self.config.suite.external
        if not (external and external.cache):
            return {}
        folder = self.home.cache / "suites" / f"{external.cache}-{'untrusted' if self.request.untrusted else 'own'}"
        folder.mkdir(parents=True, exist_ok=True)
        return {"suite-cache": folder}

    def container_name(self, purpose: str) -> str:
        return f"torchrepro-{self.lease.owner}-{purpose}-{secrets.token_hex(2)}"
