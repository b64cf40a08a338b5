"""The `runs` command: list the runs on this host."""

from typing import Any

import msgspec
from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.summary import fitted, styled, table
from torchrepro.cli.terminal import Terminal, in_words
from torchrepro.model.record import CHECK, Record
from torchrepro.model.run import Run
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.publish.hud.receipts import (
    MAX_TIMEOUT_RATE,
    MIN_CALLBACK_SUCCESS,
    MIN_DAYS_ACTIVE,
    Standing,
    standing,
    stored_receipts,
)
from torchrepro.upkeep.activity import run_folders
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context

DEFAULT_LIMIT = 20
_HEADINGS = ("Run", "Started", "Platform", "Category", "Commit", "Conclusion", "Test cases")
_SHOWN = ("id", "started", "platform", "category", "purpose", "sha", "conclusion", "reason", "counts")


def run(context: Context, terminal: Terminal, jobs: JobOptions, options: UpkeepOptions) -> Result:
    platform, home = context.options.platform, context.home
    runs: list[Run] = []
    unreadable, more = [], False
    for folder, run in run_folders(home):
        if isinstance(run, UsageError):
            unreadable.append({"id": folder.name, "path": str(folder), "reason": f"{run.cause} {run.fix}".strip()})
        elif platform in (None, run.record.platform) and jobs.category in (None, run.record.category):
            more = len(runs) == (options.limit or DEFAULT_LIMIT)
            if more:
                break
            runs.append(run)
    filters = " ".join([*context.options.words("platform"), *jobs.words("category")])
    if runs:
        rows = [_row(run.record) for run in runs]
        terminal.show(fitted(terminal, _HEADINGS, rows, spare=("Started", "Test cases", "Commit")))
    else:
        terminal.tell(f"There are no runs in {home.runs}{f' with {filters}' if filters else ''}.")
    if more:
        terminal.say("There are older runs: raise --limit.")
    for entry in unreadable:
        terminal.warn(entry["reason"])
    hud = standing([r for r in stored_receipts(home) if platform in (None, r.platform)])
    if hud:
        _show_standing(terminal, hud)
    return Result(
        0,
        {
            "hud": msgspec.to_builtins(hud),
            "runs": [_entry(run) for run in runs],
            "unreadable": unreadable,
            "more": more,
        },
    )


def _row(record: Record) -> tuple[str | Text, ...]:
    when = f"{record.started.astimezone():%Y-%m-%d %H:%M}"
    category = record.category + ("" if record.purpose in ("ci", record.category) else f" ({record.purpose})")
    conclusion, counts = styled(record.conclusion), in_words(record.counts)
    if record.category == CHECK and record.steps and record.purpose == "ci":
        category = first_line(record.steps[-1].name, 30)
    what = record.image.torch.version if record.image.torch else record.sha[:12]
    return record.id, when, record.platform, Text(category), Text(what), conclusion, counts


def _show_standing(terminal: Terminal, hud: Standing) -> None:
    """Show how this host's callbacks compare with what the HUD asks of a partner."""
    rows = table("HUD level L2", "From this host", "Needed")
    rows.add_row(
        "Callback success", f"{hud.callback_success:.0%} of {hud.callbacks}", f"{MIN_CALLBACK_SUCCESS:.0%} or more"
    )
    rows.add_row("Timeout rate", f"{hud.timeout_rate:.1%}", f"under {MAX_TIMEOUT_RATE:.0%}")
    rows.add_row("Days active", str(hud.days_active), f"{MIN_DAYS_ACTIVE} or more")
    terminal.show("", rows)
    if hud.unsent:
        terminal.warn(f"The HUD never got these runs: {', '.join(hud.unsent[-10:])}")


def _entry(run: Run) -> dict[str, Any]:
    return {**{key: msgspec.to_builtins(getattr(run.record, key)) for key in _SHOWN}, "path": str(run.path)}
