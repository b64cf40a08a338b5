"""Add up the shards of a job to one run, so that the code above deals only with whole jobs."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchrepro.model.coverage import deciding_run, is_of_plain_commit
from torchrepro.model.order import oldest_first
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import MAX_LISTED, Counts, Record
from torchrepro.model.run import Run
from torchrepro.model.usage import read_usage, write_usage
from torchrepro.runner.conclusion import conclude
from torchrepro.util.cache import ensure_folder
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import Home


def as_jobs(home: Home, runs: Iterable[Run]) -> list[Run]:
    """Reduce runs to the one that counts for each job, with its shards added up. The build comes first."""
    jobs = defaultdict(list)
    for run in _without_resumed(oldest_first(home, runs)):
        jobs[run.record.platform, run.record.suite, run.record.category].append(run)
    answers = []
    for job in jobs.values():
        attempts = [_merge(home, shards) for shards in _attempts(job)]
        answers.append(deciding_run(oldest_first(home, attempts)))
    return sorted(answers, key=lambda run: not run.record.is_build)


def _without_resumed(runs: list[Run]) -> list[Run]:
    """Drop the unfinished runs that were resumed, which a later run of the same command and job shows."""

    def job_of(run: Run) -> tuple[str, str] | None:
        request = run.record.request
        return (request.id, run.record.category) if request else None

    latest = {job_of(run): run for run in runs}
    return [run for run in runs if job_of(run) is None or latest[job_of(run)] is run or not run.record.is_unfinished]


def _attempts(runs: list[Run]) -> list[list[Run]]:
    """Sort a job's runs into attempts, each with its shards in order. Only one commit and plan are added up."""
    plans: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        record = run.record
        plan = (_count(run), record.sha, record.plan, is_of_plain_commit(run))
        plans[plan if _count(run) > 1 else record.id].append(run)
    attempts = []
    for shards in plans.values():
        by_number = defaultdict(list)
        for run in shards:
            if not _is_of_an_earlier_build(run.record, shards[-1].record):
                by_number[run.record.shard[0] if run.record.shard else 1].append(run)
        attempts.append([deciding_run(by_number[number]) for number in sorted(by_number)])
    return attempts


def _is_of_an_earlier_build(shard: Record, newest: Record) -> bool:
    """Whether a workflow has built a new image since this shard, which then says nothing about it."""
    attempts = {record.workflow_run.attempt for record in (shard, newest) if record.workflow_run}
    old, new = (record.image.wheel or record.image.id for record in (shard, newest))
    return len(attempts) > 1 and bool(new) and old != new


def _count(run: Run) -> int:
    return run.record.shard[1] if run.record.shard else 1


def _merge(home: Home, shards: Sequence[Run]) -> Run:
    """Write the sum of the shards as a run in the cache, unless it is there already."""
    if _count(shards[0]) == 1:
        return shards[0]
    key = hashlib.sha256(msgspec.json.encode([shard.record for shard in shards])).hexdigest()[:24]
    folder = home.cache / "merged" / key
    ensure_folder(folder, lambda draft: _write(Run(draft, _added_up([shard.record for shard in shards])), shards))
    sent_with = next(filter(None, (shard.settings for shard in shards)), None)
    return Run(folder, Run.open(folder).record, min(shard.origin for shard in shards), sent_with=sent_with)


def _added_up(shards: list[Record]) -> Record:
    """Sum the shards' records. Steps are joined in order, and each case's step is renumbered to match."""
    first = next((shard for shard in shards if shard.image.id), shards[0])
    hosts = (host for shard in shards if shard.steps for host in (shard.host, *shard.other_hosts))
    record = replace(
        first,
        shard=None,
        other_hosts=tuple(dict.fromkeys(host for host in hosts if host != first.host)),
        workflow_run=_to_link_to(shards).workflow_run,
        shards=max(shard.shard[1] for shard in shards if shard.shard),
        merged_from=tuple(shard.id for shard in shards),
        started=min(shard.started for shard in shards),
        finished=max((shard.finished for shard in shards if shard.finished), default=None),
        counts=sum((shard.counts for shard in shards), Counts()),
        notes=list(dict.fromkeys(note for shard in shards for note in shard.notes)),
        note_kinds={text: kind for shard in shards for text, kind in shard.note_kinds.items()},
        inputs={name: digest for shard in shards for name, digest in shard.inputs.items()},
        steps=[],
        failures=[],
        flaky=[],
    )
    record.provenance = reduce(Provenance.joined, (shard.provenance for shard in shards))
    for shard in shards:
        offset = len(record.steps)
        record.steps += shard.steps
        record.failures += [replace(case, step=case.step + offset) for case in shard.failures]
        record.flaky += [replace(case, step=case.step + offset) for case in shard.flaky]
    del record.failures[MAX_LISTED:], record.flaky[MAX_LISTED:]
    record.too_few_gpus = False
    record.conclusion, record.reason = _conclusion(record, shards)
    return record


def _to_link_to(shards: list[Record]) -> Record:
    """Choose the shard whose workflow job the sum links to, a failed one if there is any.

    It is of the last attempt, so that each attempt has a row of its own on the HUD.
    """
    attempt = max(shards, key=lambda shard: shard.id).workflow_run
    last = [s for s in shards if attempt and s.workflow_run and s.workflow_run.attempt == attempt.attempt] or shards
    return next((shard for shard in last if shard.conclusion not in (Conclusion.SUCCESS, Conclusion.SKIPPED)), last[0])


def _conclusion(record: Record, shards: list[Record]) -> tuple[Conclusion, str]:
    """Decide the conclusion of the sum, and its reason. It is never a success while a shard is missing."""
    by_number = {shard.shard[0]: shard for shard in shards if shard.shard}
    total = record.shards
    missing = [str(number) for number in range(1, total + 1) if number not in by_number]
    if missing:
        # Shards that wait for a runner are cancelled with those that have one.
        is_cancelled = any(shard.conclusion == Conclusion.CANCELLED for shard in shards)
        conclusion = Conclusion.CANCELLED if is_cancelled else Conclusion.ERROR
        return conclusion, f"There is no record of shard {', '.join(missing)} of {total} with this commit and plan."
    # With no registry, each runner makes an image of its own from the one wheel.
    images = {shard.image.wheel or shard.image.id for shard in shards} - {""}
    if len(images) > 1:
        return Conclusion.ERROR, "The shards did not run the same image."
    for conclusion in (Conclusion.RUNNING, Conclusion.CANCELLED, Conclusion.ERROR):
        for number, shard in by_number.items():
            if shard.conclusion == conclusion:
                return conclusion, f"Shard {number} of {total}: {shard.reason or conclusion}"
    if all(shard.too_few_gpus or not shard.steps for shard in shards) and any(s.too_few_gpus for s in shards):
        record.too_few_gpus = True
        return Conclusion.SKIPPED, next(shard.reason for shard in shards if shard.too_few_gpus)
    return conclude(record)


def _write(merged: Run, shards: Sequence[Run]) -> None:
    merged.save()
    offset = 0
    for shard in shards:
        merged.add_results(replace(case, step=case.step + offset) for case in shard.results())
        for name in ("packages.json", *(f"inputs/{name}" for name in shard.record.inputs)):
            _link(shard.path / name, merged.path / name)
        for index in range(len(shard.record.steps)):
            _link(shard.log(index), merged.log(offset + index))
        offset += len(shard.record.steps)
    write_usage(merged.path, [host for shard in shards for host in read_usage(shard.path)])


def _link(source: Path, target: Path) -> None:
    """Hard-link a plain file, or copy it where that fails."""
    if source.is_file() and not source.is_symlink() and not target.exists():
        target.parent.mkdir(exist_ok=True)
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)
