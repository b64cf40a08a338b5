"""Pull and push images, and files such as records, in one repository of a container registry.

Files, and the question whether an image exists, need no engine. An engine moves the images themselves, with its own
certificates and mirrors. QUAY_USERNAME and QUAY_PASSWORD, where set, take the place of the user's stored login.
"""

import os
import platform
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec
from filelock import FileLock

from torchrepro.engine.base import CHECK_NETWORK, Engine, Image, Login, Remote
from torchrepro.registry.logins import given_login, stored_login
from torchrepro.registry.routes import names_host, routes
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import lock_for
from torchrepro.util.text import PROXY_VARIABLES, login_of, without_logins
from torchrepro.util.web import Web

if TYPE_CHECKING:
    from torchrepro.registry.api import Api

_SSH_USER = re.compile(r"ssh://[\w.-]+@")
_REF = re.compile(r"(?P<repository>.+?)(?::(?P<tag>[^:/@]+))?(?:@(?P<digest>.+))?")
_DIGEST = re.compile("sha256:[0-9a-f]{64}")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_CONFIG = 2**24


class _Settings(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    labels: dict[str, str] | None = None


class _ImageConfig(msgspec.Struct):
    config: _Settings | None = None


def _refuse_logins(image: Image) -> None:
    """Raise if the image's variables or labels hold a login. An earlier release's image may hold a proxy's."""
    entries = [("variable", name, value) for name, value in image.env.items()]
    entries += [("label", name, unquote(value)) for name, value in image.labels.items()]
    for kind, name, value in entries:
        text = _SSH_USER.sub("", value)
        if without_logins(text) != text or (name in PROXY_VARIABLES and login_of(text)):
            raise UsageError(
                f"The image {image.id[:12]} holds a login in its {kind} {name}, so it is not pushed.",
                "Build it again with --no-cache. If it was ever pushed, change that password.",
            )


def host_lock(name: str) -> FileLock:
    """Return a lock for all of this user's jobs on the host, whatever their state folders."""
    user = getattr(os, "getuid", lambda: "")()  # On Windows the folder is the user's own.
    return lock_for(Path(tempfile.gettempdir(), f"torchrepro-{name}-{user}"))


def split_ref(ref: str) -> tuple[str, str]:
    """Split an image's name into its repository, and its digest or else its tag."""
    parts = _REF.fullmatch(ref)
    assert parts
    return parts["repository"], parts["digest"] or parts["tag"] or "latest"


class Registry:
    """One repository, such as quay.io/team/pytorch. `scratch` gives a private folder for temporary files."""

    def __init__(
        self, repository: str, scratch: Callable[[], Path], log_in: bool = True, web: Callable[[], Web] = Web
    ) -> None:
        self.repository = repository
        self._scratch = scratch
        self._given = given_login() if log_in else None
        self._web = web
        self._known: dict[object, Api] = {}

    def login(self, repository: str | None = None) -> Login | None:
        """Find the login for this repository, or for a mirror of it. One that was given goes to no other host."""
        repository = repository or self.repository
        is_own_host = repository.partition("/")[0] == self.repository.partition("/")[0]
        return (self._given if is_own_host else None) or stored_login(repository)

    def _apis(self, for_pulling: bool) -> list["Api"]:
        from torchrepro.registry.api import Api

        found = routes(self.repository, for_pulling)
        for route in found:
            if route not in self._known:
                self._known[route] = Api(route, self.login(route.repository), self._web())
        return [self._known[route] for route in found]

    def _find(self, reference: str) -> tuple["Api", dict[str, Any], str] | None:
        """Fetch a manifest, with its digest and the route that has it. No mirror can say that it is absent."""
        *mirrors, origin = self._apis(for_pulling=True)
        for api in mirrors:
            with suppress(InfraError):
                if found := api.manifest(reference):
                    return api, *found
        found = origin.manifest(reference)
        return (origin, *found) if found else None

    def ping(self) -> None:
        """Raise unless the repository can be read. It asks for an absent image, as a list of tags can take minutes."""
        self._find("torchrepro-ping")

    def list_tags(self) -> list[str]:
        """Ask the registry for all its tags. A repository that does not exist has none."""
        return self._apis(for_pulling=False)[0].tags()

    def pull(self, engine: Engine, ref: str) -> bool:
        """Pull an image of this repository. Returns False only if the registry says that it has no such image."""
        reference = split_ref(ref)[1]
        with suppress(InfraError):  # The engine may have a way that we lack, and else it says what is wrong.
            if names_host(ref) and self._find(reference) is None:
                return False
        engine.pull(Remote(ref, self.login(), partial(self._describe, reference)), self._scratch())
        return True

    def _describe(self, reference: str) -> tuple[Image, Remote]:
        """Read an image's id, labels and variables, and name it by its digest on the route that has it."""
        ref = f"{self.repository}:{reference}"
        try:
            api, manifest, digest = self._find(reference) or _raise_gone(ref)
            own_digest = digest
            if "manifests" in manifest:  # A list, with an image for each architecture.
                machine = _ARCHITECTURES.get(platform.machine(), platform.machine())
                fitting = [one for one in manifest["manifests"] if one["platform"]["architecture"] == machine]
                manifest, own_digest = api.manifest(fitting[0]["digest"]) or _raise_gone(ref)
            config_digest = _DIGEST.fullmatch(manifest["config"]["digest"])[0]  # type: ignore[index]
            settings = msgspec.json.decode(api.blob(config_digest, _MAX_CONFIG), type=_ImageConfig).config
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"{ref} is not an image for this host's architecture.", "Name another image.") from None
        settings = settings or _Settings()
        image = Image.of(config_digest, settings.labels, [f"{self.repository}@{digest}"], settings.env)
        return image, Remote(f"{api.route.repository}@{own_digest}", api.login, is_insecure=api.route.is_insecure)

    def push(self, engine: Engine, image: Image, tag: str) -> str:
        """Push an image under a tag. Returns its digest in the registry, which differs from the local one."""
        _refuse_logins(engine.find(image.id) or image)
        return engine.push(image, Remote(f"{self.repository}:{tag}", self.login()), self._scratch())

    def push_file(self, file: Path, tag: str) -> None:
        from torchrepro.registry import files

        with tempfile.TemporaryDirectory(dir=self._scratch()) as folder:
            files.push_file(self._apis(for_pulling=False)[0], file, tag, Path(folder))

    def pull_file(self, tag: str, file: Path, max_bytes: int) -> bool:
        """Fetch what `push_file` pushed. Returns False only if the registry says that it has no such tag."""
        from torchrepro.registry import files

        if found := self._find(tag):
            files.read_file(found[0], found[1], f"{self.repository}:{tag}", file, max_bytes)
        return found is not None


def _raise_gone(ref: str) -> Any:
    raise InfraError(f"Cannot pull {ref}: the registry no longer has all of it.", CHECK_NETWORK)
