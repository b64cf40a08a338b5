"""Find the runs of the command that --resume names, and make sure that no other process is at work on them."""

import re

from torchrepro.engine.lease import is_alive
from torchrepro.model.listing import local_listings
from torchrepro.model.record import RUN_ID_PATTERN
from torchrepro.model.run import Run
from torchrepro.store.local import may_belong_with, open_local
from torchrepro.store.lookup import NoRun, find_runs
from torchrepro.store.runs import RunStore
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context


def run_to_resume(context: Context, name: str, category: str | None) -> Run:
    """Find one run of the command that `name` means. If it means several, take the newest that is unfinished."""
    home = context.home
    if re.fullmatch(RUN_ID_PATTERN, name) and (home.runs / name).exists():
        runs = [open_local(home, home.runs / name)]
    else:
        try:
            jobs = find_runs(context.without_registry(), name, category, to_resume=True)
        except NoRun:  # Its message would say that the registry lacks the run too.
            if name == "last":
                raise
            jobs = []
        if not (jobs and all(job.is_own for job in jobs)):
            fix = "Resume it on the host that made it, or run it here with --replay."
            raise UsageError(f"{name} is not a run of this host, so it cannot be resumed here.", fix)
        # A job that never started has the folder of the run that planned it.
        folders = [[home.runs / shard for shard in job.record.merged_from] or [job.path] for job in jobs]
        runs = [open_local(home, folder) for own in folders for folder in own if folder.parent == home.runs]
    if not runs:
        raise UsageError("That call ended before it made a run, so there is nothing to resume.", "Leave out --resume.")
    return max(runs, key=lambda run: (run.record.is_unfinished, run.record.id))


def take_attempts(context: Context, run: Run) -> dict[str, Run]:
    """Claim the run's command for this process, and return the latest attempt at each of its jobs, by category."""
    record, home, lease = run.record, context.home, context.lease
    assert record.request
    context.prepare_engine()  # It removes the containers of a run that was killed.
    with locked(home.cache / "locks" / "resume", context.progress.say):
        for other in lease.others_with_request(record.request.id):
            if is_alive(other):
                raise UsageError(f"Run {record.id} is still running, or is being resumed.", "Wait for it, or stop it.")
            raise InfraError(f"The containers of run {record.id} may still be running.", "Run `torchrepro doctor`.")
        lease.note_request(record.request.id)
    for folder in (home.runs / name for name in RunStore(context).unreadable):
        if may_belong_with(folder, [record]):
            raise UsageError(f"{folder} cannot be read, and may be one of these runs.", "Delete it, or start again.")
    of_call = (
        open_local(home, home.runs / one.folder) for one in local_listings(home)[::-1] if one.call == record.call
    )
    request = record.request.id
    return {one.record.category: one for one in of_call if one.record.request and one.record.request.id == request}
