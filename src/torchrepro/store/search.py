"""Look for runs in the registry's index first, and in its slow list of all tags only if that finds too little."""

from collections.abc import Callable

from torchrepro.model.run import Run
from torchrepro.store.registry import RecordGone
from torchrepro.util.errors import UsageError
from torchrepro.workspace.workspace import Workspace


class NotListed(UsageError):
    """A run is not among those known so far. The registry's full list of tags may still have it."""

    pass


def search(workspace: Workspace, find: Callable[[], list[Run]]) -> list[Run]:
    """Call `find`, and again with the registry's full list if it finds nothing or a run that lacks a shard."""
    while True:
        try:
            runs = find()
        except RecordGone:
            continue
        except NotListed:
            if not _list_all(workspace):
                raise
        else:
            if (runs and all(run.is_whole for run in runs)) or not _list_all(workspace):
                return runs


def _list_all(workspace: Workspace) -> bool:
    """Fetch the full list from a registry that the search has used. False if none has more to tell."""
    return any(registry.was_asked and registry.list_all() for registry in workspace.registries.values())
