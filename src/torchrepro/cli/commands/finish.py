"""The `finish` command: clean up after a workflow job, however it ended, and push its records."""

from torchrepro.cli.jobs import try_to_publish
from torchrepro.cli.results import Result, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.model.listing import key_of
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.store.runs import Query, RunStore
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal, jobs: JobOptions, how: RunOptions) -> Result:
    context.prepare_engine()  # Removes the containers of killed processes, and closes their records.
    store = RunStore(context)
    query = Query(group_key=key_of(context.group), platform=context.options.platform, category=jobs.category)
    runs = [run for run in map(store.open, store.on_this_host(query)) if how.shard in (None, run.record.shard)]
    set_outputs(paths="\n".join(str(run.path) for run in runs))
    ended = [run for run in runs if run.record.conclusion != Conclusion.RUNNING]
    codes = [try_to_publish(context, terminal, run) for run in ended] if context.options.push else []
    if context.options.push and not jobs.category and not any(codes):
        store.index_jobs(context.group)
    for run in runs:
        terminal.show(f"{run.record.category}: {run.record.conclusion}, in {run.path}")
    return Result(worst_code(codes), {"paths": [str(run.path) for run in runs]})
