"""The Apptainer engine, for clusters: it runs a registry's images as an ordinary user, with no daemon.

An image is converted to a SIF file once. A step writes to an overlay folder on the local disk, which is removed when it
ends, or else becomes a layer of a new image. Apptainer can neither build from a Dockerfile nor push such an image.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torchrepro.engine import container_line as common
from torchrepro.engine import facts, orphans
from torchrepro.engine.base import FREE_SPACE, Placement, Recipe, Remote
from torchrepro.engine.container import Program
from torchrepro.engine.container_line import Policy, each
from torchrepro.engine.folder_store import FolderEngine, FolderImage, remove_folder
from torchrepro.engine.gpus import choosing
from torchrepro.engine.host import temporary_parent
from torchrepro.model.plan import Step
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Watch, attend, stream
from torchrepro.util.signals import shielded
from torchrepro.util.state import locked

_SIF = "image.sif"
# Apptainer makes no mount point in /dev, so what belongs there is linked.
_IN_DEV, _FOR_DEV = re.compile(r":/dev/(?=torchrepro-)"), "/.torchrepro-dev"
# By these, a site or a profile would add mounts, variables and GPUs to every container.
_OWN_SETTING = re.compile(r"(APPTAINER|SINGULARITY)(ENV_.*|_(?!TMPDIR|CONFIGDIR|CONFIG_FILE).*)")
_NAMESPACES = "It needs user namespaces and FUSE. Ask the admin to allow them, as with user.max_user_namespaces."
apptainer = Program(
    "apptainer",
    "Install Apptainer 1.3 or newer, or load its module, or leave out --engine.",
    {
        "user namespace": _NAMESPACES,
        "/dev/fuse": _NAMESPACES,
        "no space left on device": f"{FREE_SPACE} Or point TMPDIR at a local folder with more room.",
        "overlay": "Point TMPDIR at a folder on a local disk.",
        "failed to run command": "The image lacks this program. Check that it is a PyTorch image.",
    },
)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OWN_SETTING.fullmatch(name)}


def _sealed() -> list[str]:
    """List the flags that keep the host's files, variables and processes out of a container."""
    flags = ["--containall", "--no-mount=home,cwd,hostfs,bind-paths", "--no-eval", "--no-privs", "--no-umask"]
    return [*flags, "--userns"] if facts.is_rootless() else flags  # Its setuid mode takes no folder as an overlay.


def try_apptainer() -> None:
    """Raise InfraError unless a container with an overlay starts. Its image is a folder with the host's programs."""
    scratch = Path(tempfile.mkdtemp(prefix="torchrepro-doctor-", dir=temporary_parent()))
    try:
        for folder in ("root/etc", "root/dev", "root/proc", "root/sys", "root/tmp", "root/var/tmp", "overlay"):
            (scratch / folder).mkdir(parents=True)
        binds = each("--bind", [f"{x}:{x}:ro" for x in ("/usr", "/bin", "/lib", "/lib64") if Path(x).exists()])
        flags = [*_sealed(), "--overlay", str(scratch / "overlay"), *binds, "--pwd=/"]
        apptainer.checked("exec", *flags, str(scratch / "root"), "/bin/true", timeout=90, env=_environment())
    finally:
        remove_folder(scratch)


class Apptainer(FolderEngine):
    """Runs each step in a SIF file, under the layers that were made on it."""

    name = "apptainer"
    isolated = True
    note = "Apptainer ran this, under the user's own id, and no limit but the timeout applied."

    def __init__(self, folder: Path, policy: Policy) -> None:
        super().__init__(folder)
        self.policy = replace(policy, selinux=False)  # It labels nothing.

    def version(self) -> str:
        if "," in str(self.folder):
            raise UsageError(
                f"Apptainer cannot mount from {self.folder}.", "Set TORCHREPRO_HOME to a path with no comma."
            )
        return apptainer.at_least((1, 3), apptainer.checked("--version", timeout=60).rpartition(" ")[2])

    def require(self, job: Literal["build", "push"]) -> None:
        what = "build a toolchain image" if job == "build" else "push"
        raise UsageError(
            f"Apptainer cannot {what}.",
            "Run `torchrepro build --push` where there is podman or Docker, and name the same --registry here.",
        )

    def _is_whole(self, image: FolderImage) -> bool:
        *layers, base = map(self._root, image.layers)
        return (base / _SIF).is_file() and all(layer.is_dir() for layer in layers)

    def _scratch(self, placement: Placement) -> Path:
        """Name a step's folder. It is not in the cache, since a network file system cannot hold a writable overlay."""
        return temporary_parent() / placement.name

    def command(self, step: Step, placement: Placement) -> list[str]:
        image, scratch, policy = self._stored(step.image), self._scratch(placement), self.policy
        *layers, base = map(self._root, image.layers if image else ["IMAGE"])
        line = ["apptainer", "--silent", "exec", *_sealed(), "--workdir", str(scratch)]
        line += each("--overlay", [*(f"{layer}:ro" for layer in reversed(layers)), str(scratch / "overlay")])
        volumes = common.volumes(step, placement, policy)
        binds = [_IN_DEV.sub(rf":{_FOR_DEV}/", volume) for volume in volumes]
        linking = ["/bin/sh", "-c", f'ln -s {_FOR_DEV}/* /dev && exec "$@"', "sh"] if binds != volumes else []
        binds += ["/etc/hosts:/etc/hosts:ro"]  # It shares the host's network, and so its name.
        if (access := policy.gpu) and placement.gpus.gpus:
            # --rocm would put the host's libraries before the image's.
            line += ["--nv"] if access.vendor == "nvidia" else []
            binds += [] if access.vendor == "nvidia" else common.devices(placement.gpus, access, rootless=True)
        line += [*each("--bind", binds), "--pwd", step.workdir]
        # Apptainer's own --env splits a value at commas, and cannot set HOME.
        of_gpus = choosing(access, placement.gpus, step.env, sees_all=bool(access and access.vendor != "other"))
        variables = ["HOME=/root", *common.variables(step, placement, policy, of_gpus)]
        launched = common.launched(step, placement, policy)
        return [*line, str(base / _SIF), "env", *variables, *common.timer(step, placement), *linking, *launched]

    @contextmanager
    def _laid_out(self, step: Step, placement: Placement) -> Iterator[dict[str, str]]:
        """Make the step's folder and the network's files, and yield Apptainer's environment."""
        if (image := self._stored(step.image)) is None:
            raise InfraError(f"Apptainer has no image {step.image}.", "Run the command again, which pulls it.")
        self._below[placement.name] = image
        scratch, mark = self._scratch(placement), orphans.mark(placement.owner, placement.name)
        passed = {name: os.environ[name] for name in (*self.policy.proxies(), *placement.secrets)}
        passed = {} if placement.keep else passed | dict(placement.given_secrets)
        passed[orphans.MARK] = mark  # Apptainer's own process hides its variables.
        # Apptainer lets proxies through even where it keeps all else out.
        env = {name: value for name, value in _environment().items() if not name.lower().endswith("_proxy")}
        env |= {f"APPTAINERENV_{name}": value for name, value in passed.items()}
        exported = common.exported_inside(step, placement, self.policy)
        scratch.mkdir(mode=0o700)
        try:
            (scratch / "overlay").mkdir()
            self._make_mount_points(step, placement, image)
            with self.policy.network.for_step(step.kind).laid_out(placement.name, exported):
                yield env | {orphans.MARK: mark}
        finally:
            with shielded():
                orphans.kill(mark)
                remove_folder(scratch)

    def _make_mount_points(self, step: Step, placement: Placement, image: FolderImage) -> None:
        """Make those in a layer's folders. Apptainer puts its own below the layers, where such a folder hides them."""
        for mount in step.needs.mounts:
            target = Path(mount.target).relative_to("/")
            tops = (self._root(layer) / "upper" / target.parts[0] for layer in image.layers[:-1])
            if any(top.is_dir() and not top.is_symlink() for top in tops):
                point = self._scratch(placement) / "overlay/upper" / target
                point.parent.mkdir(parents=True, exist_ok=True)
                point.mkdir(exist_ok=True) if placement.source(mount).is_dir() else point.touch()

    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        with self._laid_out(step, placement) as env:
            line, seconds = self.command(step, placement), step.needs.timeout
            code = stream(line, watch, seconds, env=env, timer_codes=common.TIMER_CODES)
            if code == 0 and placement.keep:
                self._keep(placement)
        return 128 - code if code and code < 0 else code

    def _keep(self, placement: Placement) -> None:
        layer = self._root(placement.name)
        (layer / "work").mkdir(parents=True)
        # Unlike shutil, mv also takes along the devices and attributes that stand for deleted files.
        Program("mv", "", apptainer.fixes).checked(str(self._scratch(placement) / "overlay/upper"), str(layer))

    def interact(self, step: Step, placement: Placement) -> int:
        with self._laid_out(step, placement) as env:
            return attend(self.command(step, placement), env)

    def fault(self, code: int, log_tail: str) -> str | None:
        is_own = code in (125, 126, 127, 255) or (code and re.search(r"(?m)^\S*(FATAL:   |ERROR  : )", log_tail))
        return apptainer.fault(code, log_tail) if is_own else None

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        return ["apptainer", "build", str(self._root("IMAGE") / _SIF), "docker://TOOLCHAIN-IN-THE-REGISTRY"]

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        self.require("build")
        return None

    def pull(self, remote: Remote, scratch: Path) -> None:
        assert remote.describe
        image, source = remote.describe()
        root = self._root(image.id)
        with locked(self.folder / "locks" / image.id, lambda _: None):
            if not (root / _SIF).is_file():
                self._convert(source, root, scratch.name)
            self._store_pulled(image, remote.ref)

    def _convert(self, source: Remote, root: Path, owner: str) -> None:
        name = f"torchrepro-{owner}-{root.name[:12]}"
        draft, scratch = self._root(name), Path(os.environ.get("APPTAINER_TMPDIR") or temporary_parent(), name)
        env = _environment() | {"APPTAINER_TMPDIR": str(scratch), orphans.MARK: orphans.mark(owner, name)}
        if login := source.login:
            env |= {"APPTAINER_DOCKER_USERNAME": login.username, "APPTAINER_DOCKER_PASSWORD": login.password}
        env["APPTAINER_MKSQUASHFS_ARGS"] = "-comp lz4"  # Several times as fast as the default. 1.3 has no such flag.
        try:
            for folder in (draft, scratch):
                folder.mkdir(parents=True)
            flags = ["--disable-cache", *(["--no-https"] if source.is_insecure else [])]
            result = apptainer("--quiet", "build", *flags, str(draft / _SIF), f"docker://{source.ref}", env=env)
            if result.code:
                raise source.error("pull", result.complaint)
            root.mkdir(exist_ok=True)
            (draft / _SIF).replace(root / _SIF)
        finally:
            for folder in (draft, scratch):
                remove_folder(folder)

    def remove_owned(self, owner: str) -> None:
        orphans.kill(orphans.mark(owner))
        for folder in temporary_parent().glob(f"torchrepro-{owner}-*"):
            remove_folder(folder)
        self._remove_roots(owner)
