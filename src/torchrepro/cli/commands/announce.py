"""The `announce` command: tell the HUD that a pull request's job has started."""

from torchrepro.cli.hud import show_receipts
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.publish.hud.jobs import pull_request_dispatch, send_pull_request
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal) -> Result:
    dispatch = pull_request_dispatch()
    if dispatch is None:
        raise UsageError("Only a pull request's job is announced to the HUD.", "A nightly needs only report's --hud.")
    return Result(*show_receipts(terminal, [send_pull_request(context, dispatch, None)]))
