"""What one invocation shares: its request, config, engine, upstream and commit. Each is found when needed."""

import os
import re
import secrets
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torchrepro.core.config import SCRIPTS, Config, load_config
from torchrepro.core.errors import UsageError
from torchrepro.core.progress import Progress
from torchrepro.core.request import Request
from torchrepro.core.runs import new_run_id
from torchrepro.core.state import Home
from torchrepro.engine import facts, gpus
from torchrepro.engine.base import Engine
from torchrepro.engine.host import HostEngine
from torchrepro.engine.lease import Lease, reap
from torchrepro.engine.podman import Podman
from torchrepro.engine.podman_line import Policy
from torchrepro.engine.registry import CREDENTIALS, Registry
from torchrepro.upstream.mirror import Mirror

DEFAULT_PLATFORM = "cuda"
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://.+|[\w.-]+@[\w.-]+:.+")


@dataclass
class Context:
    request: Request
    progress: Progress
    home: Home
    lease: Lease
    group: str = field(default_factory=new_run_id)
    commit: str | None = None  # Set by the first command that resolves it, so that later sessions agree.

    @classmethod
    def start(cls, request: Request, progress: Progress) -> "Context":
        home = Home.from_environment(request.cwd)
        return cls(request, progress, home, Lease(home))

    def derive(self, **changes: Any) -> "Context":
        """For other options, within the same process."""
        return Context(replace(self.request, **changes), self.progress, self.home, self.lease)

    def close(self) -> None:
        self.lease.release()

    @cached_property
    def config(self) -> Config:
        return load_config(self.request.platform or DEFAULT_PLATFORM, self.request.config_dir)

    def engine_named(self, name: str) -> Engine:
        platform = self.config.platform
        if name == "host":
            return HostEngine(self.home.cache / "host", platform.gpu.vendor if platform.gpu else None)
        return Podman(Policy(platform.gpu, platform.http_proxy, facts.is_rootless(), facts.has_selinux()))

    @cached_property
    def renderer(self) -> Engine:
        """The engine, unchecked: enough to print commands."""
        return self.engine_named(self.request.engine or "podman")

    @cached_property
    def engine_version(self) -> str:
        return self.renderer.version()

    @cached_property
    def engine(self) -> Engine:
        """The engine, known to be there, and cleared of what killed jobs left."""
        _ = self.engine_version
        for run_id in reap(self.home, self.engine_named):
            self.progress.warn(f"Cleared up after run {run_id}, whose torchrepro was killed.")
        self.lease.note_engine(self.renderer)
        return self.renderer

    @cached_property
    def upstream(self) -> str | None:
        given = self.request.upstream or self.config.platform.upstream
        if given is None or _REMOTE.fullmatch(given):
            return given
        return str((self.request.cwd / Path(given).expanduser()).resolve())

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
        if repository in (None, "none") or not self.renderer.isolated:
            return None
        return Registry(str(repository), lambda: self.lease.scratch)

    def registry_to_push_to(self) -> Registry:
        if self.registry is None:
            cause = "--push needs a registry." if self.renderer.isolated else "The host engine cannot push."
            raise UsageError(cause, "Pass --registry REPOSITORY and use podman, or leave out --push.")
        return self.registry

    @cached_property
    def gpus(self) -> gpus.Inventory:
        found = gpus.take_inventory(self.config.platform.gpu, self.request.gpus, os.environ)
        if self.request.dry_run and not found.installed and self.config.platform.gpu:
            self.progress.say("This host has no GPU, so the lines are for a host with eight.")
            return gpus.imagined(self.request.gpus)
        return found

    @cached_property
    def secrets(self) -> tuple[bytes, ...]:
        """Values to keep out of logs."""
        names = (*self.config.platform.toolchain.secrets.values(), CREDENTIALS[1])
        return tuple(os.fsencode(value) for name in names if len(value := os.environ.get(name, "").strip()) >= 4)

    @cached_property
    def scripts(self) -> Path:
        """A copy to mount, because SELinux would relabel the user's own checkout."""
        return Path(shutil.copytree(SCRIPTS, self.lease.scratch / f"scripts-{secrets.token_hex(2)}"))

    def container_name(self, purpose: str) -> str:
        return f"torchrepro-{self.lease.owner}-{purpose}-{secrets.token_hex(2)}"
