"""A workspace, seen through one set of options: their config, engine, upstream and registry, each found when needed."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from msgspec import structs

from torchrepro.config.loader import Config, load_config
from torchrepro.engine import facts
from torchrepro.engine.base import Engine
from torchrepro.engine.gpus import Allocation, Inventory, dry_run_inventory, take_inventory
from torchrepro.engine.homes import sign_in
from torchrepro.engine.lease import Lease, reap
from torchrepro.engine.network import Network, read_ca_bundle
from torchrepro.engine.podman import Podman
from torchrepro.engine.podman_line import Policy
from torchrepro.model.plan import Needs, StepKind, Volume
from torchrepro.model.progress import Progress
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import Purpose, Request
from torchrepro.model.run import Run, new_run_id
from torchrepro.model.variables import OPTION, Placeholder, secret_variables, values_of
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.registry.tag_index import IndexedRegistry
from torchrepro.upstream.buildinputs import BuildInputs
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.state import Home, make_marked
from torchrepro.util.text import without_credentials
from torchrepro.util.units import plural
from torchrepro.workspace.actions import workflow_group
from torchrepro.workspace.run_config import with_settings_of
from torchrepro.workspace.workspace import Workspace

DEFAULT_PLATFORM = "cuda"
_KEYS_OF_HOST = (
    "gpu",
    "registry",
    "upstream",
    "http_proxy",
    "ca_bundle",
    "pip_index",
    "monitor_interval",
    "hud",
    "runner",
)
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://.+|[\w.-]+@[\w.-]+:.+")


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    options: WorkspaceOptions
    group: str
    call: str  # Ties together the runs of one call, even where they join different groups.
    purpose: Purpose = "ci"
    inherited: Provenance = field(default_factory=Provenance)  # From the run or plan whose steps are followed.
    planned_here: bool = False  # A build or a selection came first, so tests are not a replay of somebody else's.
    config_names_engine: bool = True  # Not if another host's record named the platform.
    request: Request | None = None  # Of a command that can be resumed.

    @classmethod
    def start(cls, workspace: Workspace, options: WorkspaceOptions) -> Self:
        context = cls(workspace, options, workflow_group() or workspace.id, workspace.id)
        if not (options.image and options.image.startswith("@")):
            return context
        if context.registry is None:
            raise UsageError("--image @DIGEST needs a registry.", "Pass --registry, or name the image in full.")
        return context.using(replace(options, image=context.registry.repository + options.image))

    @property
    def home(self) -> Home:
        return self.workspace.home

    @property
    def lease(self) -> Lease:
        return self.workspace.lease

    @property
    def progress(self) -> Progress:
        return self.workspace.progress

    def using(self, options: WorkspaceOptions) -> Self:
        return replace(self, options=options)

    def on_platform(self, name: str) -> Self:
        return self.using(replace(self.options, platform=name))

    def without_registry(self) -> Self:
        return self.using(replace(self.options, registry="none"))

    def for_commit(self, sha: str) -> Self:
        """Its runs form a group of their own."""
        group = new_run_id()
        return replace(self, options=replace(self.options, sha=sha), group=group, call=group)

    def inheriting(self, run: Run) -> Self:
        """For running that run's or plan's steps, which get no more trust than they had."""
        inherited = self.inherited.joined(run.provenance.passed_on())
        options = replace(self.options, untrusted=self.options.untrusted or inherited.untrusted)
        return replace(self, options=options, inherited=inherited)

    def for_run(self, run: Run) -> Self:
        """On the run's platform. It brings the settings that it was given here, and its engine if it ran here."""
        record, asked = run.record, self.options
        if asked.platform not in (None, record.platform):
            raise UsageError(f"Run {record.id} is of the platform {record.platform}.", "Leave out --platform.")
        options = replace(asked, platform=record.platform, suite=record.suite, sha=None)
        options = with_settings_of(run, options, self.workspace)
        if run.is_own:
            options = replace(options, engine=asked.engine or record.host.engine)
        elif not record.host.isolated and asked.engine is None and asked.image is None:
            warning = f"Run {record.id} used the host engine, which only --engine host allows."
            self.workspace.once(warning, partial(self.progress.warn, warning))
        return replace(self, options=options, config_names_engine=run.is_own).inheriting(run)

    @property
    def provenance(self) -> Provenance:
        """What every run that is made in this context starts from."""
        upstream = without_credentials(self.upstream) if self.upstream else None
        return Provenance(untrusted=self.options.untrusted, upstream=upstream).joined(self.inherited)

    @cached_property
    def config(self) -> Config:
        names = (self.options.platform or DEFAULT_PLATFORM, self.options.config_dir, self.options.suite)
        config = self.workspace.once(("config", names), lambda: load_config(*names))
        return config.for_untrusted_code() if self.options.untrusted else config

    @property
    def config_digest(self) -> str:
        """Of what shapes an image or a plan. Changing one of the other keys may be what mends an error."""
        platform = structs.asdict(self.config.platform)
        del platform["public_env"]  # It shows in the values, and older records' digests lack it.
        return digest_of({key: platform[key] for key in platform if key not in _KEYS_OF_HOST}, self.config.suite)

    @cached_property
    def network(self) -> Network:
        platform = self.config.platform
        bundle = read_ca_bundle(user_path(self.workspace.cwd, platform.ca_bundle)) if platform.ca_bundle else b""
        return Network(bundle, platform.pip_index or "", self.home.cache / "ca", self.lease.path)

    def build_inputs(self, *commits: str) -> BuildInputs:
        """For changes between these commits, on this platform."""
        return BuildInputs.of(self.mirror, commits, self.config.platform.hipifies)

    def engine_named(self, name: str) -> Engine:
        platform = self.config.platform
        if name == "host":
            from torchrepro.engine.host import HostEngine

            secrets = (*platform.secrets.build, *platform.secrets.tests, *platform.toolchain.secrets.values())
            return HostEngine(
                self.home.cache / "host", platform.gpu.vendor if platform.gpu else None, self.network, secrets
            )
        return Podman(Policy(platform.gpu, platform.http_proxy, facts.is_rootless(), facts.has_selinux(), self.network))

    @cached_property
    def unchecked_engine(self) -> Engine:
        """The engine, unchecked: enough to print commands."""
        name = self.options.engine or (self.config.platform.engine if self.config_names_engine else "podman")
        if name == "host" and self.options.untrusted:
            raise UsageError("Untrusted code never runs on the host.", "Use a platform whose engine is podman.")
        return self.engine_named(name)

    @cached_property
    def engine_version(self) -> str:
        return self.workspace.once(("version", self.unchecked_engine.name), self.unchecked_engine.version)

    @cached_property
    def engine(self) -> Engine:
        """The engine, known to be there, and cleared of what killed jobs left."""
        _ = self.engine_version
        for run_id in reap(self.home, self.engine_named):
            self.progress.warn(f"Cleared up after run {run_id}, whose torchrepro was killed.")
        self.lease.note_engine(self.unchecked_engine)
        if self.unchecked_engine.name == "podman":
            sign_in(self.home)
        return self.unchecked_engine

    @cached_property
    def upstream(self) -> str | None:
        given = self.options.upstream or self.config.platform.upstream
        if given is None or _REMOTE.fullmatch(given):
            return given
        return str(user_path(self.workspace.cwd, given))

    @cached_property
    def mirror(self) -> Mirror:
        if self.upstream is None:
            raise UsageError(f"The platform {self.config.name} names no upstream.", "Pass --upstream URL-OR-PATH.")
        path = Path(self.upstream)
        if not _REMOTE.fullmatch(self.upstream) and not ((path / ".git").exists() or (path / "objects").is_dir()):
            raise UsageError(f"{path} is not a git repository.", "Give --upstream a URL or a repository's top folder.")
        return self.workspace.once(("mirror", self.upstream), partial(Mirror, self.upstream, self.home, self.progress))

    @cached_property
    def registry(self) -> IndexedRegistry | None:
        repository = self.options.registry or self.config.platform.registry
        if repository in (None, "none") or not self.unchecked_engine.isolated:
            return None
        log_in = not self.options.untrusted
        registry = IndexedRegistry(str(repository), lambda: self.lease.scratch, log_in)
        return self.workspace.registries.setdefault((registry.repository, log_in), registry)

    def registry_to_push_to(self) -> IndexedRegistry:
        if self.registry is None:
            cause = "--push needs a registry." if self.unchecked_engine.isolated else "The host engine cannot push."
            raise UsageError(cause, "Pass --registry REPOSITORY and use podman, or leave out --push.")
        return self.registry

    @cached_property
    def gpus(self) -> Inventory:
        return self.workspace.once(("gpus", self.config.platform.gpu, self.options.gpus), self._find_gpus)

    def _find_gpus(self) -> Inventory:
        found = take_inventory(self.config.platform.gpu, self.options.gpus, os.environ)
        if self.options.dry_run and not found.installed and self.config.platform.gpu:
            self.progress.say("This host has no GPU, so the lines are for a host with eight.")
            return dry_run_inventory(self.options.gpus)
        return found

    def gpus_on_idle_host(self, needs: Needs) -> Allocation:
        """It claims nothing. The GPUs that are claimed in their place are as many, and of the same models."""
        return self.gpus.allocate(needs) if needs.max_gpus else Allocation()

    def claim(self, seats: Sequence[Allocation], at_least: int, what: str) -> dict[Allocation, Allocation]:
        """For each seat that can be had, the GPUs to use. It waits for `at_least` seats. Others are told `what`."""
        if self.options.dry_run or not seats[0].gpus:
            return {seat: seat for seat in seats}
        wanted = [seat.gpus for seat in seats]
        held = self.workspace.claims.take(wanted, at_least, self.gpus.pool, what, self.engine.name)
        filled = (seat for seat in seats if seat.gpus[0] in held)
        return {seat: Allocation(tuple(held[gpu] for gpu in seat.gpus)) for seat in filled}

    def allocate(self, needs: Needs) -> Allocation:
        """For a shell, which has no record. The GPUs are held until the call ends."""
        seat = self.gpus_on_idle_host(needs)
        return self.claim([seat], 1, "a shell")[seat]

    def has_lost(self, given: Allocation) -> bool:
        """Asks the driver again."""
        return bool(given.gpus) and not {*given.gpus} <= {*take_inventory(self.config.platform.gpu, (), {}).installed}

    def gpu_shortage(self, needed: int) -> str | None:
        if not needed or len(self.gpus.usable) >= needed:
            return None
        found = f"this host has {len(self.gpus.usable)} to give"
        return f"These tests need {plural(needed, 'GPU')}, and {found}. {self.gpus.remark}".strip()

    @property
    def is_trusted(self) -> bool:
        """Neither a pull request's code nor a stranger's steps are going to run."""
        return not (self.inherited.foreign or self.options.untrusted)

    def secrets_for(self, kind: StepKind) -> tuple[str, ...]:
        """The variables that a step is given, of those that are set."""
        if self.inherited.foreign:  # A stranger chose the steps, or the commit that a bisect compiles.
            return ()
        platform = self.config.platform
        names = {
            "toolchain": tuple(platform.toolchain.secrets.values()),
            "compile": platform.secrets.build,
            "tests": platform.secrets.tests,
        }
        return tuple(name for name in names.get(kind, ()) if os.environ.get(name))

    def given_secrets(self, kind: StepKind) -> dict[str, str]:
        """Those among --env that plainly are secrets."""
        secrets = secret_variables(self.options.env) if kind in ("tests", "command") else {}
        if secrets and not self.is_trusted:
            raise UsageError(
                f"{min(secrets)} looks like a secret, which untrusted code and a stranger's steps never get.",
                "Leave out that --env.",
            )
        return secrets

    def withheld_env(self, env: Mapping[str, str], kind: StepKind = "install") -> dict[str, str]:
        """What this host has for the placeholders among a step's variables."""
        self.given_secrets(kind)  # It may refuse.
        given, values = values_of(self.options.env), {}
        for name, text in env.items():
            if (placeholder := Placeholder.read(text)) is None:
                continue
            place, is_build = placeholder.place, kind == "compile"
            value = given.get(name) if place == OPTION else self.config.withheld.value(place, name, is_build)
            if value is not None and place != OPTION and not self.is_trusted:
                if self.inherited.foreign and not is_build:  # The run says that it lacks it.
                    continue
                raise UsageError(
                    f"{name}, under {place} in the config, may be a secret, which untrusted code never gets.",
                    "If it is one, move it to `secrets`. If not, list it under public_env.",
                )
            if is_build and (value is None or not placeholder.fits(name, value)):
                raise UsageError(
                    f"The image was built with a value of {name} that it does not store, and that the config lacks.",
                    f"Set {name} under build.env as it was then.",
                )
            if value is not None:
                values[name] = value
        return values

    @cached_property
    def suite_volumes(self) -> dict[Volume, Path]:
        """The cache that the suite's config grants. Untrusted steps get one that ends with the job."""
        external = self.config.suite.external
        if not (external and external.cache):
            return {}
        own = self.home.cache / "suites" / f"{external.cache}-own"
        folder = own if self.is_trusted else self.lease.scratch / "suites" / external.cache
        make_marked(folder)
        return {"suite-cache": folder}
