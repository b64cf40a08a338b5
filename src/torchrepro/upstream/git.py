"""Call git without prompts or hooks, and whatever repository the user's environment points to."""

import os
from dataclasses import dataclass
from pathlib import Path

from torchrepro.util.errors import InfraError
from torchrepro.util.process import Captured, capture

_REPOSITORY_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"}
_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.autocrlf=false",
    "core.fsmonitor=false",
    "core.longpaths=true",
    "gc.autoDetach=false",
    "log.showSignature=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=120",
)


@dataclass(frozen=True)
class Git:
    """Runs git in one repository. Calling it returns the command's output as text."""

    path: Path
    settings: tuple[str, ...] = ()
    is_cache: bool = False  # If a cache is damaged, git must not use a repository further up in its place.
    index: Path | None = None  # In place of the repository's own, so that no other process is in the way.
    tree: Path | None = None  # The working tree to read, for a repository that has none.

    def attempt(self, *arguments: str, stdin: bytes = b"", fetches_lazily: bool = True) -> Captured:
        """Run a command that may fail, and return its exit code and output."""
        env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", "GIT_LITERAL_PATHSPECS": "1"}
        if self.index:
            env["GIT_INDEX_FILE"] = str(self.index)
        if self.tree:
            env |= {"GIT_DIR": str(self.path), "GIT_WORK_TREE": str(self.tree)}
        if not fetches_lazily:
            env["GIT_NO_LAZY_FETCH"] = "1"
        if self.is_cache:
            env["GIT_CEILING_DIRECTORIES"] = str(self.path.resolve().parent)
        settings = [word for setting in (*_SETTINGS, *self.settings) for word in ("-c", setting)]
        result = capture(["git", *settings, "-C", str(self.tree or self.path), *arguments], env=env, stdin=stdin)
        if result.code == 127:
            raise InfraError("git is not installed.", "Install git, or name a commit that has been built already.")
        return result

    def raw(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run a command and return its output as bytes. Raises InfraError if it fails."""
        result = self.attempt(*arguments, stdin=stdin)
        if result.code:
            raise InfraError(
                f"git {arguments[0]} failed in {self.path}:\n{result.complaint}",
                "Check the network, --upstream and the free disk space.",
            )
        return result.stdout

    def __call__(self, *arguments: str) -> str:
        return self.raw(*arguments).decode(errors="replace").strip()
