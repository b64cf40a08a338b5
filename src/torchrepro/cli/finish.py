"""The commands at the two ends of a workflow job: announce and finish."""

from torchrepro.cli.ci import try_to_publish
from torchrepro.cli.report import show_receipts
from torchrepro.cli.results import Result, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.model.run import stored_runs
from torchrepro.report.hud.jobs import pull_request_dispatch, send_pull_request
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def announce_command(context: Context, terminal: Terminal) -> Result:
    dispatch = pull_request_dispatch()
    if dispatch is None:
        raise UsageError("Only a pull request's job is announced to the HUD.", "A nightly uses `report --hud` alone.")
    return Result(*show_receipts(terminal, [send_pull_request(context, dispatch, None)]))


def finish_command(context: Context, terminal: Terminal) -> Result:
    """For a step that runs however the job ended."""
    request = context.request
    _ = context.engine  # Removes the containers of killed processes, and closes their records.
    runs = [
        run
        for run in stored_runs(context.home)
        if (run.record.group, run.record.purpose) == (context.group, "ci")
        and request.platform in (None, run.record.platform)
        and request.category in (None, run.record.category)
        and request.shard in (None, run.record.shard)
    ]
    set_outputs(paths="\n".join(str(run.path) for run in runs))
    ended = [run for run in runs if run.record.conclusion != Conclusion.RUNNING]
    codes = [try_to_publish(context, terminal, run) for run in ended] if request.push else []
    for run in runs:
        terminal.show(f"{run.record.category}: {run.record.conclusion}, in {run.path}")
    return Result(worst_code(codes), {"paths": [str(run.path) for run in runs]})
