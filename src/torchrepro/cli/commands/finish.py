"""The command finish, for a workflow job's last step."""

from torchrepro.cli.jobs import try_to_publish
from torchrepro.cli.results import Result, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.model.run import stored_runs
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal, jobs: JobOptions, how: RunOptions) -> Result:
    """For a step that runs however the job ended."""
    _ = context.engine  # Removes the containers of killed processes, and closes their records.
    runs = [
        run
        for run in stored_runs(context.home)
        if (run.record.group, run.record.purpose) == (context.group, "ci")
        and context.options.platform in (None, run.record.platform)
        and jobs.category in (None, run.record.category)
        and how.shard in (None, run.record.shard)
    ]
    set_outputs(paths="\n".join(str(run.path) for run in runs))
    ended = [run for run in runs if run.record.conclusion != Conclusion.RUNNING]
    codes = [try_to_publish(context, terminal, run) for run in ended] if context.options.push else []
    for run in runs:
        terminal.show(f"{run.record.category}: {run.record.conclusion}, in {run.path}")
    return Result(worst_code(codes), {"paths": [str(run.path) for run in runs]})
