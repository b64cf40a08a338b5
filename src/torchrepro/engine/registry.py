"""An image repository, reached through podman so that its certificates, mirrors and logins apply."""

import base64
import json
import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from torchrepro.core.errors import InfraError
from torchrepro.core.process import Captured
from torchrepro.engine.podman import podman

CREDENTIALS = ("QUAY_USERNAME", "QUAY_PASSWORD")
_NOT_FOUND = re.compile(r"manifest unknown|name unknown|404 \(?Not Found|StatusCode: 404|was deleted or has expired")
_DENIED = re.compile("unauthorized|authentication required|denied|invalid username", re.IGNORECASE)
_MAX_TAGS = 1_000_000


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
        if "no space left" in result.complaint.lower():
            fix = "Free some space: `torchrepro gc`."
        elif _DENIED.search(result.complaint):
            fix = "Set QUAY_USERNAME and QUAY_PASSWORD, or run `podman login`."
        else:
            fix = "Check the network, or pass --registry none to use only what is on this host."
        return InfraError(f"Cannot {action}:\n{result.complaint}", fix)

    @cached_property
    def tags(self) -> list[str]:
        """As they were when first asked for."""
        options = ("--list-tags", f"--limit={_MAX_TAGS}", "--format={{.Tag}}")
        result = self._call("search", *options, self.repository, timeout=600)
        if result.code and not _NOT_FOUND.search(result.complaint):
            raise self._error(f"list the tags of {self.repository}", result)
        return [] if result.code else result.text.split()

    def pull(self, ref: str) -> bool:
        """False only if the registry says that it has no such image."""
        result = self._call("pull", "--quiet", "--", ref)
        if result.code and not _NOT_FOUND.search(result.complaint):
            raise self._error(f"pull {ref}", result)
        return not result.code

    def push(self, image: str, tag: str) -> str:
        """Returns the digest in the registry, which differs from the local one."""
        digest_file = self._scratch() / f"digest-{os.urandom(4).hex()}"
        result = self._call("push", "--quiet", f"--digestfile={digest_file}", image, f"{self.repository}:{tag}")
        if result.code:
            raise self._error(f"push {self.repository}:{tag}", result)
        return digest_file.read_text().strip()
