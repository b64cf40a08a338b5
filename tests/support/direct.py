"""Call the layers below the command line in this process, which takes milliseconds where a command takes a second."""

from contextlib import contextmanager
from unittest import mock

from torchrepro.model.progress import Progress
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.workspace.context import Context
from torchrepro.workspace.workspace import Workspace


class Heard(Progress):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


@contextmanager
def context_of(machine, **options):
    """As one invocation on that machine would have it."""
    upstream = str(machine.upstream) if machine.upstream else None
    defaults = {"platform": "sample", "upstream": upstream, "config_dir": machine.config}
    with mock.patch.dict("os.environ", machine.env, clear=True):
        workspace = Workspace(machine.path, Heard())
        try:
            yield Context.start(workspace, WorkspaceOptions(**defaults | options))
        finally:
            workspace.close()
