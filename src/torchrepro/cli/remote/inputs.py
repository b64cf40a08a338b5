"""Find the user's files and runs that a command names, and the paths that they get on the other host."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.config_files import parts_to_send
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.model.listing import Listing, key_of, local_listings
from torchrepro.ssh.trees import Member, SentTree, members_of
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home

Commands = Sequence[tuple[str, Arguments]]

_OF_PATHS = ("DIR", "FILE", "PATH", "FILE-OR-URL", "FILE-OR-COMMIT", "RUN", "SCRIPT")
# The job asks for the edits of the first, the second comes back, and the third names files of the commit.
_STAY_HERE = ("src", "output", "include")
_SIDE_BY_SIDE = ("script", "script_file", "file")  # They share a tree, since they find each other by relative paths.
_HAS_NO_RUN = {"sha", "good", "bad", "command", "script", "torch"}


@dataclass
class Inputs:
    """The files that one command sends.

    Each keeps its whole path, below a tree's files/. So a path there, less its start, is the path here.
    """

    cwd: Path
    trees: dict[str, SentTree] = field(default_factory=dict)  # By option.

    @classmethod
    def of(cls, arguments: Arguments, cwd: Path) -> "Inputs":
        inputs = cls(cwd)
        if arguments.keys() & _SIDE_BY_SIDE:
            from torchrepro.probe.user_files import UserFiles

            script = arguments.get("script") or arguments.get("script_file")
            UserFiles.read(cwd, script, arguments.get("file", ()))  # It refuses what is wrong.
        members: dict[str, dict[str, Member]] = {}
        for name, value in arguments.items():
            for path in filter(None, (inputs._path(name, one) for one in _each(value))):
                own = members.setdefault(_tree_of(name), {})
                for part in parts_to_send(path) if name == "config_dir" else [path]:
                    own |= members_of(part, name_in_tree(part))
                own.setdefault(name_in_tree(path), "/")
        inputs.trees = {name: SentTree(own) for name, own in members.items()}
        return inputs

    def _path(self, name: str, value: object) -> Path | None:
        """Return the file that an option's value names, or None if it names none that is sent."""
        metavar = OPTIONS[name].metavar
        is_word = value == "" or (metavar, value) == ("RUN", "last") or (name, value) == ("disabled_tests", "none")
        is_wheel = name in ("torch", "good", "bad") and str(value).endswith(".whl")  # An environment is that host's.
        if not (is_wheel or metavar in _OF_PATHS) or name in _STAY_HERE or is_word:
            return None
        path = Path(os.path.normpath(self.cwd / os.path.expanduser(str(value))))  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110
            return path.parent if path.name == "run.json" else path
        if isinstance(value, Path) or (metavar == "FILE-OR-URL" and "://" not in str(value)):
            raise UsageError(f"{path} does not exist.", "With --on, name a file of this machine. It is sent.")
        return None

    def there(self, arguments: Arguments, trees_folder: str) -> dict[str, Any]:
        """Return the arguments with the other host's paths."""

        def moved(name: str, value: object) -> object:
            path = self._path(name, value)
            return f"{trees_folder}/{self.trees[_tree_of(name)].name}/{name_in_tree(path)}" if path else value

        return {
            name: tuple(moved(name, one) for one in value) if name in ("file", "patch") else moved(name, value)
            for name, value in arguments.items()
        }

    def cwd_there(self, trees_folder: str) -> str | None:
        """Return the job's current folder, if --file needs one: it lays files out by their place below that."""
        tree = self.trees.get(_tree_of("file"))
        return f"{trees_folder}/{tree.name}/{name_in_tree(self.cwd)}" if tree else None


def _each(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _tree_of(option: str) -> str:
    return _SIDE_BY_SIDE[0] if option in _SIDE_BY_SIDE else option


def name_in_tree(path: Path) -> str:
    return "files/" + path.as_posix().replace(":", "").lstrip("/")


def runs_meant(commands: Commands, home: Home) -> list[str]:
    """Return the runs of this machine that a RUN may mean. The other host chooses among them and its own."""
    asked = [(name, arguments) for command, arguments in commands for name in _run_names(command, arguments)]
    listings = local_listings(home) if asked else []
    newest = [next((one for one in listings if _is_meant(one, *request)), None) for request in asked]
    keys = {key for listing in filter(None, newest) for key in (listing.group_key, listing.call) if key}
    return [listing.folder for listing in listings if listing.group_key in keys or listing.call in keys]


def _run_names(command: str, arguments: Arguments) -> Iterator[str]:
    yield from (value or "last" for name, value in arguments.items() if OPTIONS[name].metavar == "RUN")
    if "run" in COMMANDS[command].options and not arguments.keys() & {"run", *_HAS_NO_RUN}:
        yield "last"


def _is_meant(listing: Listing, name: str, arguments: Arguments) -> bool:
    if name == listing.id or key_of(name) == listing.group_key:
        return True
    is_of_job = all(arguments.get(key) in (None, getattr(listing, key)) for key in ("platform", "category"))
    return is_of_job and listing.purpose == "ci" and (name == "last" or listing.sha.startswith(name.lower()))
