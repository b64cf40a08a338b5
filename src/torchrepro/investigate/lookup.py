"""Find the runs that a RUN argument stands for."""

import hashlib
import re
import shlex
from dataclasses import replace
from pathlib import Path

from torchrepro.model import bundle
from torchrepro.model.record import GROUP_PATTERN
from torchrepro.model.run import Origin, Run, stored_runs
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.store.merge import as_jobs
from torchrepro.store.registry import by_preference, fetch_record, group_key, stored_records
from torchrepro.testing.shards import find_plan, never_run
from torchrepro.upstream.mirror import PREFIX, ambiguous
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.paths import user_path
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import reproduce_line

_FORMS = (
    "RUN is a run id, last, a run's folder or zip, an Actions run's URL, or a commit. `torchrepro runs` lists runs."
)


class NoRun(UsageError):
    pass


def find_runs(context: Context, name: str | None, category: str | None = None) -> list[Run]:
    """One run for each job, with its shards added up. The build, if there is one, comes first."""
    name = name or "last"
    jobs = as_jobs(context.home, _named(context, name, category))
    # The cells of a matrix run together.
    jobs = [job for job in jobs if job.record.platform == context.options.platform] or jobs
    if len(cells := sorted(job.record.platform for job in jobs if job.record.category == category)) > 1:
        raise UsageError(f"{name} has {category} runs of {', '.join(cells)}.", "Choose one with --platform.")
    for job in jobs:
        if job.record.merged_from or not job.is_own:
            job.record.reproduce = _command_for(context, job, name)
    if category and all(job.record.category != category for job in jobs):
        raise UsageError(f"{name} has no {category} run.", suggest(category, {job.record.category for job in jobs}))
    return [job for job in jobs if category in (None, job.record.category)]


def _command_for(context: Context, job: Run, name: str) -> str:
    """Built from checked fields, since people paste it and a stranger's record could say anything."""
    record = job.record
    where = WorkspaceOptions(platform=record.platform, sha=record.sha, registry=context.options.registry)
    if record.is_build:
        return shlex.join(["torchrepro", "build", *where.words()])
    where = replace(where, suite=record.suite)
    if not any(step.started for step in record.steps):
        return reproduce_line(record.category, replace(where, fresh=True))
    is_elsewhere = "/" in name or name.endswith(".zip")
    return reproduce_line(record.category, where, RunOptions(replay=name if is_elsewhere else record.id))


def _named(context: Context, name: str, category: str | None) -> list[Run]:
    if name.startswith(("http://", "https://")):
        from torchrepro.workspace.artifacts import download

        otherwise = "Name the run by its commit instead, which needs only the registry."
        return [run for found in download(context, name, "torchrepro*", otherwise) for run in bundle.runs_in(*found)]
    if name == "last":
        return _newest_group(_local(context, category)) or _fail("There is no run on this host yet.")
    if re.fullmatch(GROUP_PATTERN, name):
        return _by_id(context, name, category) or _fail(f"There is no run {name}, on this host or in the registry.")
    path = user_path(context.workspace.cwd, name[:4000])
    if path.exists():
        return _from_path(context, path)
    if name.endswith((".zip", ".json")) or not re.fullmatch(r"\w[\w./+~^-]*", name):
        return _fail(f"{path} does not exist.")
    return _by_commit(context, name, category)


def _fail(cause: str) -> list[Run]:
    raise NoRun(cause, _FORMS)


def _local(context: Context, category: str | None) -> list[Run]:
    platform = context.options.platform
    runs = (run for run in stored_runs(context.home) if run.record.purpose == "ci")
    runs = (run for run in runs if not context.options.suite or run.record.suite == context.config.other_suite)
    return [run for run in runs if platform in (None, run.record.platform) and category in (None, run.record.category)]


def _newest_group(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.record.group == runs[0].record.group]


def _from_path(context: Context, path: Path) -> list[Run]:
    if path.is_dir() or path.name == "run.json":
        runs = bundle.runs_in(path if path.is_dir() else path.parent, str(path))
        own = context.home.runs.resolve()
        return [Run(run.path, run.record, Origin.OWN) if run.path.resolve().parent == own else run for run in runs]
    if not path.is_file():
        return _fail(f"{path} is neither a folder nor a file.")
    status = path.stat()
    key = hashlib.sha256(f"{path} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")).hexdigest()[:24]
    folder = context.home.cache / "fetched" / f"zip-{key}"
    if not folder.exists():
        bundle.unpack(path, folder, str(path))
    return bundle.runs_in(folder, str(path))


def _by_id(context: Context, name: str, category: str | None) -> list[Run]:
    if (context.home.runs / name).exists():
        return _with_other_shards(context, Run.open(context.home.runs / name, Origin.OWN))
    local = [run for run in _local(context, None) if run.record.group == name]
    # The jobs of a workflow run may have run on other hosts too.
    if local and not name.startswith("actions-") and not any(run.record.shard for run in local):
        return local
    context = context.for_run(local[0]) if local else context
    stored = stored_records(context, any_suite=not context.options.suite)
    if named := next((record for record in stored if record.id == name), None):
        return _with_other_shards(context, fetch_record(context, named))
    here = {run.record.id for run in local}
    wanted = [r for r in stored if r.group == group_key(name) and category in (None, r.category) and r.id not in here]
    runs = local + [fetch_record(context, record) for record in wanted]
    if category and all(run.record.category != category for run in runs):
        plan = find_plan(context, category, group=name)
        return [never_run(plan)] if plan else runs
    return runs


def _with_other_shards(context: Context, run: Run) -> list[Run]:
    """A shard's id stands for its whole job."""
    record = run.record
    if record.shard in (None, (1, 1)):
        return [run]
    context, job = context.for_run(run), (group_key(record.group), record.platform, record.category)
    found = {other.record.id: other for other in _local(context, record.category) if other.record.group == record.group}
    for stored in stored_records(context):
        if (stored.group, stored.platform, stored.category) == job:
            found[stored.id] = found.get(stored.id) or fetch_record(context, stored)
    return [run, *(other for other in found.values() if other.record.shard != record.shard)]


def _by_commit(context: Context, name: str, category: str | None) -> list[Run]:
    """The newest scheduled run of the commit, else the newest."""
    local = [run for run in _local(context, category) if not run.record.is_build or category]
    matches = {
        run.record.sha for run in local if PREFIX.fullmatch(name.lower()) and run.record.sha.startswith(name.lower())
    }
    if len(matches) > 1:
        raise ambiguous(name, list(matches))
    sha = matches.pop() if matches else resolve(context, name)
    local = [run for run in local if run.record.sha == sha and (context.options.suite or not run.record.suite)]
    local.sort(key=lambda run: bool(run.record.filtered or run.record.edited))  # A quick try does not hide the job.
    if local:
        context = context.for_run(local[0])
    wanted = (context.config.name, sha)
    stored = [r for r in stored_records(context) if (r.platform, r.sha) == wanted and category in (None, r.category)]
    groups = [group for group in by_preference(stored) if any(r.category != "build" for r in group)]
    is_newer = bool(groups and local and groups[0][0].kind == "m" and groups[0][0].id > local[0].record.id)
    if groups and (not local or local[0].record.filtered or is_newer or any(r.kind == "s" for r in groups[0])):
        here = {run.record.id: run for run in local}
        return [here.get(record.id) or fetch_record(context, record) for record in groups[0]]
    return _newest_group(local) or _fail(f"There is no {context.config.name} run of commit {sha[:12]}.")
