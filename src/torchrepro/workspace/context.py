"""`Context` is what a command works with: its options, and the config, engine, upstream and registry that they name.

Each of those is found when first read. Reading a property changes nothing on the host: what does is a method.
GPUs are in gpus.py and secrets in secrets.py.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from msgspec import structs

from torchrepro.config.loader import Config, load_config
from torchrepro.engine import choice, facts
from torchrepro.engine.base import Engine
from torchrepro.engine.container import ContainerEngine
from torchrepro.engine.container_line import Policy
from torchrepro.engine.homes import register_home
from torchrepro.engine.lease import Lease, reap
from torchrepro.engine.network import Network, read_ca_bundle
from torchrepro.engine.packaged import WithPackages
from torchrepro.engine.shelf import Shelf
from torchrepro.model.plan import Volume
from torchrepro.model.progress import Progress
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import Purpose, Request
from torchrepro.model.run import Run, new_run_id
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.registry.tag_index import IndexedRegistry
from torchrepro.upstream.buildinputs import BuildInputs
from torchrepro.upstream.mirror import Mirror
from torchrepro.upstream.patches import Patches, read_patches
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.state import Home, make_marked
from torchrepro.util.text import first_line, without_credentials
from torchrepro.util.web import Web
from torchrepro.workspace.actions import workflow_group
from torchrepro.workspace.default_platform import wheel_platform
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
    "pins",
)
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://.+|[\w.-]+@[\w.-]+:.+")


@dataclass(frozen=True)
class Context:
    """One set of options within an invocation. A command derives others from it, as for another commit or run."""

    workspace: Workspace
    options: WorkspaceOptions
    group: str
    call: str  # Ties together the runs of one invocation, even where they join different groups.
    purpose: Purpose = "ci"
    inherited: Provenance = field(default_factory=Provenance)  # From the run or plan whose steps are followed.
    planned_here: bool = False  # A build or a selection came first, so the tests are not a replay.
    config_names_engine: bool = True  # False if the platform was taken from another host's record.
    is_between_versions: bool = False  # A bisection's ends are published wheels, whatever the platform compiles.
    has_inline_packages: bool = False  # Some of --pip's are named by a script, which may be anybody's.
    request: Request | None = None  # Of a command that can be resumed.

    @classmethod
    def start(cls, workspace: Workspace, options: WorkspaceOptions) -> Self:
        """Make a command's first context. An `--image @DIGEST` is completed with the registry's name."""
        context = cls(workspace, options, workflow_group() or workspace.group or workspace.id, workspace.id)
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
        """Return a context for another commit, whose runs form a group of their own."""
        group = new_run_id()
        return replace(self, options=replace(self.options, sha=sha), group=group, call=group)

    def inheriting(self, run: Run) -> Self:
        """Return a context for running the steps of a run or plan, which get no more trust than they had."""
        inherited = self.inherited.joined(run.provenance.passed_on())
        options = replace(self.options, untrusted=self.options.untrusted or inherited.untrusted)
        return replace(self, options=options, inherited=inherited)

    def for_run(self, run: Run) -> Self:
        """Return a context on the run's platform. A run of this host also brings its settings and its engine."""
        record, asked = run.record, self.options
        if asked.platform not in (None, record.platform):
            raise UsageError(f"Run {record.id} is of the platform {record.platform}.", "Leave out --platform.")
        options = replace(asked, platform=record.platform, suite=record.suite, sha=None)
        options = with_settings_of(run, options, self.workspace)
        if run.is_own and not asked.torch:
            options = replace(options, engine=asked.engine or record.host.engine)
        elif not (record.host.isolated or asked.engine or asked.image or asked.torch or record.image.torch):
            warning = f"Run {record.id} used the host engine, which only --engine host allows."
            self.workspace.once(warning, partial(self.progress.warn, warning))
        return replace(self, options=options, config_names_engine=run.is_own).inheriting(run)

    @property
    def provenance(self) -> Provenance:
        """The provenance that every run of this context starts with."""
        upstream = without_credentials(self.upstream) if self.upstream else None
        own = Provenance(untrusted=self.options.untrusted, upstream=upstream, patches=tuple(self.patch_files))
        return own.joined(self.inherited)

    @cached_property
    def config(self) -> Config:
        return self._named_config.with_patches(self.patches.digest) if self.options.patch else self._named_config

    @cached_property
    def patches(self) -> Patches:
        """The patches of --patch. They are read once, so an edit in mid-run changes nothing."""
        read = partial(read_patches, self.mirror, self.workspace.cwd, self.options.patch)
        return self.workspace.once(("patches", self.upstream, self.options.patch), read)

    @property
    def patch_files(self) -> dict[str, bytes]:
        """The same, as the inputs that a record keeps."""
        return {patch.stored_as: patch.content for patch in self.patches.patches} if self.options.patch else {}

    @property
    def patch_notes(self) -> list[str]:
        """What a bisection's answer has to say of them."""
        names = ", ".join(first_line(patch.name) for patch in self.patches.patches) if self.options.patch else ""
        return [f"Each commit was tried with --patch {names}. Without that, it may do otherwise."] if names else []

    @cached_property
    def _named_config(self) -> Config:
        platform = self.options.platform or DEFAULT_PLATFORM
        if self.options.project and not self.options.platform:  # Its owner has no image of PyTorch, and no registry.
            platform = wheel_platform(self.workspace, self.options.gpus)
        names = (platform, self.options.config_dir, self.options.suite)
        config = self.workspace.once(("config", names), lambda: load_config(*names))
        return config.for_untrusted_code() if self.options.untrusted else config

    @property
    def config_digest(self) -> str:
        """A hash of the config that shapes images and plans. The host's keys are left out: a fix may change them."""
        platform = structs.asdict(self.config.platform)
        del platform["public_env"]  # It shows in the values, and older records' digests lack it.
        return digest_of({key: platform[key] for key in platform if key not in _KEYS_OF_HOST}, self.config.suite)

    @cached_property
    def network(self) -> Network:
        platform = self.config.platform
        bundle = read_ca_bundle(user_path(self.workspace.cwd, platform.ca_bundle)) if platform.ca_bundle else b""
        return Network(bundle, platform.pip_index or "", self.home.cache / "ca", self.lease.path)

    @cached_property
    def web(self) -> Web:
        """The HTTP client, with the platform's `ca_bundle`. Raises UsageError if that is unusable."""
        named = self.config.platform.ca_bundle
        # Reading `network` checks the file.
        bundle = user_path(self.workspace.cwd, named) if named and self.network.ca_bundle else None
        return self.workspace.once(("web", bundle), lambda: Web(bundle))

    def build_inputs(self, *commits: str) -> BuildInputs:
        """Return the rules that tell which changes between these commits need a compile, on this platform."""
        return BuildInputs.of(self.mirror, commits, self.config.platform.hipifies)

    def engine_named(self, name: str) -> Engine:
        platform = self.config.platform
        policy = Policy(platform.gpu, platform.http_proxy, facts.is_rootless(), facts.has_selinux(), self.network)
        secrets = (*platform.secrets.build, *platform.secrets.tests, *platform.toolchain.secrets.values())
        engine = choice.engine_named(name, self.home.cache, policy, self.config.name, secrets)
        if self.workspace.node and isinstance(engine, ContainerEngine):
            engine.shelf = Shelf(self.home.cache / "shelf")
        return engine

    @property
    def _asked_engine(self) -> str | None:
        """The engine that the options or the platform insist on. A platform's `podman` stands for any that works."""
        configured = self.config.platform.engine
        is_binding = configured != "podman" and (self.config_names_engine or configured != "host")
        return self.options.engine or (configured if is_binding else None)

    @cached_property
    def engine(self) -> WithPackages:
        """The engine that the options choose. Use `prepare_engine` to look up a first image or to run a step."""
        name = self._asked_engine or self.workspace.once("container engine", choice.container_engine)
        if name is None and self.is_trusted and choice.is_in_image_of(self.config.name):
            name = "host"
        if name == "host" and self.options.untrusted:
            raise UsageError("Untrusted code never runs on the host.", "Use a container engine.")
        return WithPackages(self.engine_named(name or choice.first_installed()), self.home.cache)

    def engine_version(self) -> str:
        """Ask the engine for its version. Raises InfraError if it cannot work on this host."""
        return self.workspace.once(("version", self.engine.name), self.engine.version)

    def prepare_engine(self) -> WithPackages:
        """Check that the engine works, clear up after killed processes, and return the engine.

        That is done once for each invocation and engine, so further calls cost nothing.
        """
        self.workspace.once(("prepared", self.engine.name), self._prepare_engine)
        return self.engine

    def _prepare_engine(self) -> None:
        version = self.engine_version()
        if self._asked_engine is None and self.engine.name != "podman":
            instead = "the image that this container was started from" if self.engine.runs_in_place else ""
            self.progress.say(f"There is no podman here, so this uses {instead or f'{self.engine.name} {version}'}.")
        for run_id in reap(self.home, self.engine_named):
            self.progress.warn(f"Cleared up after run {run_id}, which was killed half way.")
        self.lease.note_engine(self.engine)  # So that the next process can clear up if this one is killed.
        register_home(self.engine.name, self.home)

    @cached_property
    def upstream(self) -> str | None:
        """The URL or the absolute path of PyTorch's repository."""
        given = self.options.upstream or self._named_config.platform.upstream
        if given is None or _REMOTE.fullmatch(given):
            return given
        return str(user_path(self.workspace.cwd, given))

    @cached_property
    def mirror(self) -> Mirror:
        if self.upstream is None:
            raise UsageError(
                f"The platform {self._named_config.name} names no upstream.", "Pass --upstream URL-OR-PATH."
            )
        path = Path(self.upstream)
        if not _REMOTE.fullmatch(self.upstream) and not ((path / ".git").exists() or (path / "objects").is_dir()):
            raise UsageError(f"{path} is not a git repository.", "Give --upstream a URL or a repository's top folder.")
        return self.workspace.once(("mirror", self.upstream), partial(Mirror, self.upstream, self.home, self.progress))

    @cached_property
    def registry(self) -> IndexedRegistry | None:
        """The registry of images and records. The host engine has none, unless it is inside one of those images."""
        repository = self.options.registry or self.config.platform.registry
        if repository in (None, "none") or (self._asked_engine == "host" and not self.engine.runs_images):
            return None
        log_in = not self.options.untrusted
        registry = IndexedRegistry(str(repository), lambda: self.lease.scratch, log_in, lambda: self.web)
        return self.workspace.registries.setdefault((registry.repository, log_in), registry)

    def registry_to_push_to(self) -> IndexedRegistry:
        self.engine.require("push")
        if self.registry is None:
            raise UsageError("--push needs a registry.", "Pass --registry REPOSITORY, or leave out --push.")
        return self.registry

    @property
    def is_trusted(self) -> bool:
        """False if a pull request's code or the steps of an untrusted record are going to run."""
        return not (self.inherited.foreign or self.options.untrusted)

    def make_suite_volumes(self) -> dict[Volume, Path]:
        """Create the cache folder that the suite's config asks for. Untrusted steps get one that ends with the job."""
        external = self.config.suite.external
        if not (external and external.cache):
            return {}
        if self.is_trusted:
            folder = self.home.cache / "suites" / f"{external.cache}-own"
        else:
            folder = self.lease.scratch / "suites" / external.cache
        make_marked(folder)
        return {"suite-cache": folder}
