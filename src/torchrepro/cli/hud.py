"""Send results to the HUD, and show what became of them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from torchrepro.cli.terminal import Terminal
from torchrepro.model.run import Run
from torchrepro.options.runs import HudOptions
from torchrepro.publish.hud.receipts import Receipt
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.workspace.context import Context


def show_receipts(terminal: Terminal, receipts: Sequence[Receipt]) -> tuple[int, dict[str, Any]]:
    """Show what became of each result, and return an exit code and the JSON keys."""
    for receipt in receipts:
        if receipt.status == "sent":
            terminal.show(f"Sent to the HUD: {receipt.job}")
            continue
        advice = {
            "failed": f" `torchrepro report {receipt.run} --hud` sends it again.",
            "duplicate": " If that one is wrong, start resend.yml with `correct`.",
        }
        message = f"HUD, {receipt.job}: {receipt.status}. {receipt.detail}{advice.get(receipt.status, '')}"
        terminal.warn(message)
        terminal.workflow_command("error" if receipt.status == "failed" else "warning", terminal.spell(message))
    failed = any(receipt.status == "failed" for receipt in receipts)
    return InfraError.exit_code if failed else 0, {"hud": msgspec.to_builtins(receipts)}


def tell_hud(
    context: Context, terminal: Terminal, runs: Sequence[Run], options: HudOptions
) -> tuple[int, dict[str, Any]]:
    """Send these runs to the HUD if --hud asks for that, and return an exit code and the JSON keys."""
    if options.correct and not options.hud:
        raise UsageError("--correct replaces a result on the HUD.", "Add --hud.")
    if not options.hud:
        return 0, {}
    from torchrepro.publish.hud.jobs import pull_request_dispatch, send_nightly, send_pull_request

    dispatch = pull_request_dispatch()
    if dispatch is None:
        return show_receipts(terminal, send_nightly(context, runs, options.correct))
    return show_receipts(terminal, [send_pull_request(context, dispatch, runs)])
