"""An image repository, reached through podman so that its certificates, mirrors and logins apply."""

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

from filelock import FileLock

from torchrepro.engine.base import KIND_LABEL
from torchrepro.engine.podman import checked, podman
from torchrepro.registry.publishable import refuse_logins
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured
from torchrepro.util.state import lock_for

CREDENTIALS = ("QUAY_USERNAME", "QUAY_PASSWORD")
# A file is one image in the user's store, for all who push or pull it at once, and the first to finish removes it.
RECORDS_LOCK = "records"
_NOT_FOUND = re.compile(
    r"manifest unknown|name unknown|name not known|404 \(?Not Found|StatusCode: 404|was deleted or has expired"
)
# Only for these two requests does "not found" speak of the image or the repository. For a blob, for one
# architecture's manifest, for a token or for the registry's front door, it is a fault.
_THE_MANIFEST = re.compile(r"initializing source \S+ (?:\S+ )?reading manifest (?!.*bearer token)")
_THE_TAG_LIST = re.compile(r"fetching tags list: (?!.*bearer token)")
_MIRRORS = re.compile(r"\(Mirrors also failed: .*\]\): ", re.DOTALL)
_PAGE_OF_TAGS = re.compile(rb"GET https?://(\S+/tags/list[^\s\"]*)")
_DENIED = re.compile("unauthorized|authentication required|denied|invalid username", re.IGNORECASE)
_FILE = "record.zip"
_MAX_TAGS = 1_000_000
_LISTING_SECONDS = 1800


def _without_log(result: Captured) -> Captured:
    """podman's log lines come before and after its error, and may quote the errors of earlier tries."""
    return replace(result, stderr=re.sub(rb"(?m)^time=.* level=.*\n", b"", result.stderr))


def _is_absent(result: Captured, request: re.Pattern[str]) -> bool:
    error = _MIRRORS.sub("", _without_log(result).stderr.decode(errors="replace"))
    return bool(request.search(error) and _NOT_FOUND.search(error))


def host_lock(name: str) -> FileLock:
    """Runners on one host share the user's image store, even when each has a state folder of its own."""
    user = getattr(os, "getuid", lambda: "")()  # On Windows the folder is the user's own.
    return lock_for(Path(tempfile.gettempdir(), f"torchrepro-{name}-{user}"))


class Registry:
    def __init__(self, repository: str, scratch: Callable[[], Path], log_in: bool = True) -> None:
        self.repository = repository
        self._scratch = scratch
        self._log_in = log_in

    def _call(self, verb: str, *arguments: str, timeout: float | None = None) -> Captured:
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
        """By asking for one image that is not there, as a list of tags can take minutes."""
        result = self._call("pull", "--quiet", f"{self.repository}:torchrepro-ping", timeout=30)
        if result.code and not _is_absent(result, _THE_MANIFEST):
            raise self._error(f"reach {self.repository}", result)

    def list_tags(self) -> list[str]:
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
        """False only if the registry says that it has no such image."""
        result = self._call("pull", "--quiet", "--", ref)
        if result.code and not _is_absent(result, _THE_MANIFEST):
            raise self._error(f"pull {ref}", result)
        return not result.code

    def push(self, image: str, tag: str) -> str:
        """Returns the digest in the registry, which differs from the local one."""
        refuse_logins(image)
        digest_file = self._scratch() / f"digest-{os.urandom(4).hex()}"
        result = self._call("push", "--quiet", f"--digestfile={digest_file}", image, f"{self.repository}:{tag}")
        if result.code:
            raise self._error(f"push {self.repository}:{tag}", result)
        return digest_file.read_text().strip()

    def push_file(self, file: Path, tag: str) -> None:
        """As an image of one layer, which every registry takes."""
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
        """False only if the registry says that it has no such tag."""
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
