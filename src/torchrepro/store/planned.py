"""Add to a group the jobs that were planned and left no record, so that it cannot look green without them.

Each record lists the test jobs that its call was going to run, and a workflow runs every plan that it stores. A missing
job is `running` while another job of the group is, `cancelled` if another was cancelled, and otherwise an `error`.
"""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

import torchrepro
from torchrepro.model.listing import key_of
from torchrepro.model.record import FORMAT, Header, Host, ImageIdentity, PlannedJob, Record, Tool, now
from torchrepro.model.run import Run
from torchrepro.util.errors import Conclusion

NEVER_RAN = "This job was planned, and left no record."


def with_missing(jobs: list[Run], plans: Sequence[Run], category: str | None) -> list[Run]:
    """Return the jobs, followed by a stand-in for each that is missing.

    `plans` are the stored plans that no run followed. `category` is the one job that was asked about, if any. Without
    it, a build that did not succeed explains the missing jobs, and gets a note that names them.
    """
    missing = [_never_run(plan) for plan in plans]
    for build in (run for run in jobs if run.record.is_build):
        for outdated in (run.record for run in jobs if _is_outdated_by(run.record, build.record)):
            job = PlannedJob(outdated.category, outdated.platform)
            if not _has(missing, job):
                missing.append(_missing(job, build, jobs))
    jobs = [run for run in jobs if not _has(missing, PlannedJob(run.record.category, run.record.platform))]
    for planner in jobs:
        for job in planner.record.planned_jobs:
            if not _has([*jobs, *missing], job):
                missing.append(_missing(job, planner, jobs))
    stopped = [run.record for run in jobs if run.record.is_build and run.record.conclusion != Conclusion.SUCCESS]
    if missing and stopped and category is None:  # The build's own ending says why, and is not green.
        stopped[0].notes.append(f"These jobs never ran: {', '.join(run.record.category for run in missing)}.")
        return jobs
    return [*jobs, *missing]


def _is_outdated_by(job: Record, build: Record) -> bool:
    """Whether a workflow's later attempt built a newer commit, of which this job's tests say nothing."""
    is_of_earlier_call = job.id < build.id and (job.call is None or job.call != build.call)
    return is_of_earlier_call and job.platform == build.platform and job.sha != build.sha


def _has(runs: Sequence[Run], job: PlannedJob) -> bool:
    return any(run.record.category == job.category and job.platform in (None, run.record.platform) for run in runs)


def _never_run(plan: Run) -> Run:
    """Make the stand-in for a stored plan that no run followed."""
    reason = "No shard of this job left a record."
    record = replace(plan.record, purpose="ci", conclusion=Conclusion.ERROR, reason=reason, finished=now())
    return dataclasses.replace(plan, record=record, is_missing=True)


def _missing(job: PlannedJob, planner: Run, jobs: Sequence[Run]) -> Run:
    """Make the stand-in for a job that the run `planner` lists as planned."""
    like = planner.record
    record = blank(like, job)
    record.started, record.workflow_run = like.finished or like.started, like.workflow_run
    record.host, record.registry = Host(engine=like.host.engine), like.registry
    record.config_dir, record.scheduled = like.config_dir, like.scheduled
    endings = {run.record.conclusion for run in jobs}
    if Conclusion.RUNNING in endings:
        record.conclusion, record.reason = Conclusion.RUNNING, "This job is planned, and has not started."
    elif Conclusion.CANCELLED in endings:
        record.conclusion, record.reason = Conclusion.CANCELLED, "This job was cancelled before it started."
    return dataclasses.replace(planner, record=record, is_missing=True)


def blank(like: Header, job: PlannedJob) -> Record:
    """Make up a record for a job that left none, from another record of its call."""
    platform = job.platform or like.platform
    record = Record(
        format=FORMAT,
        id=f"{like.id[:-8]}{key_of(f'{like.id} {platform} {job.category}')}",  # The same on every call.
        group=like.group,
        call=like.call,
        planned_jobs=like.planned_jobs,
        platform=platform,
        suite=like.suite,
        category=job.category,
        sha=like.sha,
        image=ImageIdentity(ref=""),
        conclusion=Conclusion.ERROR,
        reason=NEVER_RAN,
        started=now(),
        tool=Tool(torchrepro.__version__),
        host=Host(),
    )
    record.provenance = like.provenance
    return record
