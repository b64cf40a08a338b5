"""Pull and push images, and files such as records, in one repository of a container registry.

Every request goes through podman, so podman's certificates, mirrors and logins apply, and `ca_bundle` does not.
QUAY_USERNAME and QUAY_PASSWORD, where set, take the place of podman's login.

An outage must never read as "there is no such image". So podman's error counts as that only for the request that names
the image, and any other failure raises InfraError. Quay answers 401 both for a wrong password and for a repository that
does not exist.
"""

import base64
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from torchrepro.engine.base import KIND_LABEL
from torchrepro.engine.podman import checked, podman
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured
from torchrepro.util.state import lock_for
from torchrepro.util.text import PROXY_VARIABLES, login_of, without_logins

CREDENTIALS = ("QUAY_USERNAME", "QUAY_PASSWORD")
# A file passes through podman's store as an image. Without this lock, one job could remove it while another reads it.
RECORDS_LOCK = "records"
_NOT_FOUND = re.compile(
    r"manifest unknown|name unknown|name not known|404 \(?Not Found|StatusCode: 404|was deleted or has expired"
)
# Only for these two requests does "not found" speak of the image or the repository. For a blob, for one
# architecture's manifest, for a token or for the registry's /v2/ itself, it is a fault.
_THE_MANIFEST = re.compile(r"initializing source \S+ (?:\S+ )?reading manifest (?!.*bearer token)")
_THE_TAG_LIST = re.compile(r"fetching tags list: (?!.*bearer token)")
_MIRRORS = re.compile(r"\(Mirrors also failed: .*\]\): ", re.DOTALL)
_PAGE_OF_TAGS = re.compile(rb"GET https?://(\S+/tags/list[^\s\"]*)")
_DENIED = re.compile("unauthorized|authentication required|denied|invalid username", re.IGNORECASE)
_SSH_USER = re.compile(r"ssh://[\w.-]+@")
_FILE = "record.zip"
_MAX_TAGS = 1_000_000
_LISTING_SECONDS = 1800


def _without_log(result: Captured) -> Captured:
    """Drop podman's log lines from its output, since they may quote the errors of earlier tries."""
    return replace(result, stderr=re.sub(rb"(?m)^time=.* level=.*\n", b"", result.stderr))


def _is_absent(result: Captured, request: re.Pattern[str]) -> bool:
    """Tell whether podman's error says "not found" about this kind of request."""
    error = _MIRRORS.sub("", _without_log(result).stderr.decode(errors="replace"))
    return bool(request.search(error) and _NOT_FOUND.search(error))


def _refuse_logins(image: str) -> None:
    """Raise if the image's variables or labels hold a login. An earlier release's image may hold a proxy's."""
    config = json.loads(checked("image", "inspect", "--", image))[0].get("Config") or {}
    variables = [entry.partition("=") for entry in config.get("Env") or ()]
    entries = [("variable", name, value) for name, _, value in variables]
    entries += [("label", name, unquote(value)) for name, value in (config.get("Labels") or {}).items()]
    for kind, name, value in entries:
        text = _SSH_USER.sub("", value)
        if without_logins(text) != text or (name in PROXY_VARIABLES and login_of(text)):
            raise UsageError(
                f"The image {image[:12]} holds a login in its {kind} {name}, so it is not pushed.",
                "Build it again with --no-cache. If it was ever pushed, change that password.",
            )


def host_lock(name: str) -> FileLock:
    """Return a lock for all of this user's jobs on the host.

    They share podman's store, whatever their state folders.
    """
    user = getattr(os, "getuid", lambda: "")()  # On Windows the folder is the user's own.
    return lock_for(Path(tempfile.gettempdir(), f"torchrepro-{name}-{user}"))


class Registry:
    """One repository, such as quay.io/team/pytorch. `scratch` gives a private folder for temporary files."""

    def __init__(self, repository: str, scratch: Callable[[], Path], log_in: bool = True) -> None:
        self.repository = repository
        self._scratch = scratch
        self._log_in = log_in

    def _call(self, verb: str, *arguments: str, timeout: float | None = None) -> Captured:
        """Run a podman command that talks to the registry, with our login if there is one."""
        username, password = (os.environ.get(name, "") for name in CREDENTIALS)
        if not (username and password and self._log_in):
            return podman(verb, *arguments, timeout=timeout)
        # A file that lasts for one call: `podman login` would leave the password in the user's own.
        token = base64.b64encode(f"{username}:{password}".encode()).decode()
        auth_file = self._scratch() / f"auth-{os.urandom(4).hex()}.json"
        try:
            auth_file.touch(mode=0o600)
            auth_file.write_text(json.dumps({"auths": {self.repository.partition("/")[0]: {"auth": token}}}))
            return podman(verb, f"--authfile={auth_file}", *arguments, timeout=timeout)
        finally:
            auth_file.unlink(missing_ok=True)

    def _error(self, action: str, result: Captured) -> InfraError:
        result = _without_log(result)
        if "no space left" in result.complaint.lower():
            fix = "Free some space: `torchrepro gc`."
        elif _DENIED.search(result.complaint):
            fix = (
                "Set QUAY_USERNAME and QUAY_PASSWORD, or run `podman login`. Quay gives the same answer for a "
                "repository that does not exist: create it there first, and give that account access to it."
            )
        else:
            fix = "Check the network, or pass --registry none to use only what is on this host."
        return InfraError(f"Cannot {action}:\n{result.complaint}", fix)

    def ping(self) -> None:
        """Raise unless the repository can be read. It asks for an absent image, as a list of tags can take minutes."""
        result = self._call("pull", "--quiet", f"{self.repository}:torchrepro-ping", timeout=30)
        if result.code and not _is_absent(result, _THE_MANIFEST):
            raise self._error(f"reach {self.repository}", result)

    def list_tags(self) -> list[str]:
        """Ask the registry for all its tags. A repository that does not exist has none."""
        # podman words a lost later page just as it does an absent repository. Only its log tells them apart.
        options = ("--log-level=debug", "--list-tags", f"--limit={_MAX_TAGS}", "--format=json")
        result = self._call("search", *options, self.repository, timeout=_LISTING_SECONDS)
        if not result.code:
            return [tag for listing in json.loads(result.text or "[]") for tag in listing["Tags"]]
        got_first_page = len(set(_PAGE_OF_TAGS.findall(result.stderr))) > 1
        if _is_absent(result, _THE_TAG_LIST) and not got_first_page:
            return []
        raise self._error(f"list the tags of {self.repository}", result)

    def pull(self, ref: str) -> bool:
        """Pull an image. Returns False only if the registry says that it has no such image."""
        result = self._call("pull", "--quiet", "--", ref)
        if result.code and not _is_absent(result, _THE_MANIFEST):
            raise self._error(f"pull {ref}", result)
        return not result.code

    def push(self, image: str, tag: str) -> str:
        """Push an image under a tag. Returns its digest in the registry, which differs from the local one."""
        _refuse_logins(image)
        digest_file = self._scratch() / f"digest-{os.urandom(4).hex()}"
        result = self._call("push", "--quiet", f"--digestfile={digest_file}", image, f"{self.repository}:{tag}")
        if result.code:
            raise self._error(f"push {self.repository}:{tag}", result)
        return digest_file.read_text().strip()

    def push_file(self, file: Path, tag: str) -> None:
        """Push a file as an image of one layer, which every registry takes."""
        layer = self._scratch() / f"layer-{os.urandom(4).hex()}.tar"
        with tarfile.open(layer, "w") as archive:
            archive.add(file, _FILE)
        with host_lock(RECORDS_LOCK):
            image = checked("import", "--quiet", f"--change=LABEL {KIND_LABEL}=record", str(layer)).split()[-1]
            try:
                self.push(image.removeprefix("sha256:"), tag)
            finally:
                podman("rmi", image.removeprefix("sha256:"))

    def pull_file(self, tag: str, file: Path, max_bytes: int) -> bool:
        """Fetch what `push_file` pushed. Returns False only if the registry says that it has no such tag."""
        with host_lock(RECORDS_LOCK):
            return self._pull_file(tag, file, max_bytes)

    def _pull_file(self, tag: str, file: Path, max_bytes: int) -> bool:
        ref, saved = f"{self.repository}:{tag}", self._scratch() / f"saved-{os.urandom(4).hex()}"
        if not self.pull(ref):
            return False
        try:
            if int(checked("image", "inspect", "--format={{.Size}}", ref)) > max_bytes:
                raise UsageError(f"{ref} is larger than the limit for a record.", "Delete that tag, or pass --fresh.")
            checked("save", "--quiet", "--format=docker-dir", f"--output={saved}", ref)
            layer = json.loads((saved / "manifest.json").read_bytes())["layers"][-1]["digest"].partition(":")[2]
            with tarfile.open(saved / layer) as archive, file.open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(_FILE) or io.BytesIO(), copy)
        except (tarfile.TarError, LookupError):
            raise UsageError(f"{ref} is not a record.", "Delete that tag, or pass --fresh.") from None
        finally:
            podman("rmi", ref)
            shutil.rmtree(saved, ignore_errors=True)
        return True
