"""The host engine inside a container that was started from one of our images, such as a pod or a rented GPU box.

The image's files are all there, so steps run as they were recorded, with the image's variables and none of the host's.
Nothing can be mounted, so a step's mounts and layers are put in place before it and taken off after it. A journal has
what they replaced, and the next run finishes the job if this one is killed. Steps therefore take turns.

What a step itself writes outside its temporary and cache folders stays, as it may as well be the user's. Each run lists
what has changed since the image was made, in PyTorch's checkout and in Python's packages.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from torchrepro.engine import orphans
from torchrepro.engine.base import Placement, Recipe, Remote
from torchrepro.engine.container_line import Policy
from torchrepro.engine.folder_store import FolderImage
from torchrepro.engine.gpus import choosing
from torchrepro.engine.host import HostEngine
from torchrepro.engine.pod_changes import changes
from torchrepro.engine.stamp import STAMP, Stamp
from torchrepro.engine.undo import JOURNAL, Journal
from torchrepro.model.plan import CHECKOUT, Step
from torchrepro.model.variables import as_stored
from torchrepro.util.errors import UsageError
from torchrepro.util.process import Watch, capture
from torchrepro.util.signals import shielded
from torchrepro.util.state import lock_for

_FOLDER = Path("/var/lib/torchrepro-pod")  # Among the files that it describes, so that it ends with them.
_BEFORE_OUR_STEPS = _FOLDER / "times-at-first"
_OF_DRIVER = ("LD_LIBRARY_PATH",)  # Some clusters say by this where they have put the GPU's driver.
_WITH_ENGINE = "Do that where there is podman or Docker."


class Pod(HostEngine):
    """Runs steps in the container that we are in, if that is of their image."""

    runs_images = True
    runs_in_place = True
    note = "This ran inside a container of its image, with no engine, and no limit but the timeout applied."

    def __init__(self, stamp: Stamp, policy: Policy) -> None:
        super().__init__(_FOLDER, policy.gpu, policy.network)
        self.stamp, self.policy = stamp, policy
        self._journal = Journal(_FOLDER / "undo")
        self._step_starts_at = 0  # The journal's earlier entries are of the step's mounts and the layers below it.

    def version(self) -> str:
        if not all(os.access(folder, os.W_OK) for folder in (CHECKOUT, _FOLDER.parent, "/")):
            raise UsageError(f"You cannot write to this image's {CHECKOUT}.", "Start the container as root.")
        with self._turn():
            return "inside the image"

    def require(self, job: Literal["build", "push"]) -> None:
        raise UsageError(f"There is no container engine here to {job} with.", _WITH_ENGINE)

    def _is_whole(self, image: FolderImage) -> bool:
        return image.env.get(STAMP) == self.stamp.text

    def pull(self, remote: Remote, scratch: Path) -> None:
        """Learn this image's id and names. Any other image stays absent."""
        assert remote.describe
        if (image := remote.describe()[0]).env.get(STAMP) == self.stamp.text:
            self._store_pulled(image, remote.ref)

    @property
    def _image_env(self) -> dict[str, str]:
        return next((image.env for image in self.images() if self._is_whole(image)), {})

    def _inherited(self) -> dict[str, str]:
        of_host = {name: os.environ[name] for name in (*_OF_DRIVER, *self.policy.proxies()) if name in os.environ}
        return {"HOME": "/root", **self._image_env, **of_host}

    def variables(self) -> tuple[str, ...]:
        own, given = self._image_env, self._inherited()
        return tuple(f"{x}={as_stored('host', x, given[x])}" for x in _OF_DRIVER if given.get(x) != own.get(x))

    def changed_files(self) -> list[str]:
        return self._changed if self._image_env else []  # Until the image is found, we do not know its Python.

    def _folders(self) -> list[str]:
        ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
        return list(filter(None, (CHECKOUT, capture(["python", "-c", ask], env=self._inherited(), timeout=60).text)))

    @cached_property
    def _changed(self) -> list[str]:
        with self._turn():
            return changes(self._folders(), self.stamp, _BEFORE_OUR_STEPS)

    def _translated(self, step: Step, placement: Placement) -> tuple[list[str], dict[str, str], Path]:
        return list(step.argv), step.env | choosing(self.access, placement.gpus, step.env), Path(step.workdir)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the container's files to ourselves, as the image has them, and leave them so."""
        with lock_for(self._journal.folder):
            self._journal.undo()
            try:
                yield
            finally:
                with shielded():
                    self._journal.undo()

    @contextmanager
    def _private_folders(self, placement: Placement) -> Iterator[dict[str, str]]:
        with self._turn(), super()._private_folders(placement) as folders:
            yield folders
            if placement.keep:
                self._journal.save_as_layer(self._step_starts_at, self._root(placement.name) / "layer")

    def prepare(
        self, step: Step, placement: Placement, folders: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str], Path]:
        if placement.keep and step.name != "overlay.py":  # Only that one keeps a journal of what it changes.
            raise UsageError("Only Python files can be laid over the image that we are in.", _WITH_ENGINE)
        image = self._below[placement.name] = self._require(step.image)
        if not _BEFORE_OUR_STEPS.exists():
            changes(self._folders(), self.stamp, _BEFORE_OUR_STEPS)
        for layer in reversed(image.layers[:-1]):
            self._journal.apply_layer(self._root(layer) / "layer")
        for mount in step.needs.mounts:
            self._journal.mount(placement.source(mount), Path(mount.target))
        self._step_starts_at = len(self._journal)
        argv, env, cwd = self._translated(step, placement)
        network = self.network.for_step(step.kind)
        given = {name: os.environ[name] for name in placement.secrets} | dict(placement.given_secrets)
        given |= {JOURNAL: str(self._journal.folder)} if placement.keep else {}
        given[orphans.MARK] = orphans.mark(placement.owner, placement.name)
        of_network = network.variables(network.ca_folder, network.private_folder(placement.name))
        return argv, {**self._inherited(), **of_network, **folders, **env, **given}, cwd

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        self.require("build")
        return []

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        self.require("build")
        return None
