"""Look for runs in the registry's index first, and in its slow list of all tags only if that finds too little."""

from collections.abc import Callable

from torchrepro.model.run import Run
from torchrepro.store.registry import RecordGone
from torchrepro.util.errors import UsageError
from torchrepro.workspace.workspace import Workspace


class NotListed(UsageError):
    pass


def search(workspace: Workspace, find: Callable[[], list[Run]]) -> list[Run]:
    """`find` is called again whenever more is known."""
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
    """False if no registry that the search went to has more to tell."""
    return any(registry.was_asked and registry.list_all() for registry in workspace.registries.values())
