"""Decide what each run tells the HUD, and send it.

The HUD writes a row once for each attempt of a job, and never changes it. So only a known result is sent: nothing for a
job that was skipped, is still running, or left no record of itself or of a shard. Sending a result again is safe. A
wrong one can only be superseded, by sending a correction as the next attempt.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from torchrepro.config.loader import Config
from torchrepro.config.schema import Hud
from torchrepro.model.record import Counts, WorkflowRun, now
from torchrepro.model.run import Run
from torchrepro.publish.hud import crcr
from torchrepro.publish.hud.receipts import Receipt, receipt_path
from torchrepro.util.errors import Conclusion, UsageError, worst
from torchrepro.util.state import write_atomically
from torchrepro.workspace.actions import current_workflow_run
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import web_for_publishing

# The HUD has no word for an infrastructure fault, so it shows one as a failure.
_HUD_CONCLUSIONS = {Conclusion.SUCCESS: "success", Conclusion.CANCELLED: "cancelled", Conclusion.SKIPPED: "skipped"}
_PULL_REQUEST_JOB = "build-and-sanity"


def _names(config: Config) -> Hud:
    if config.platform.hud is None:
        raise UsageError(f"The platform {config.name} has no name on the HUD.", "Set hud.name and hud.runner in it.")
    return config.platform.hud


def job_name(config: Config, category: str) -> str:
    """Name a category's job as the HUD lists it."""
    hud = _names(config)
    return f"{hud.name} / build" if category == "build" else f"{hud.name} / test ({category}, {hud.runner})"


def _workflow_run(recorded: WorkflowRun | None = None) -> WorkflowRun:
    if found := recorded or current_workflow_run():
        return found
    raise UsageError(
        "Only a GitHub Actions job can report to the HUD.", "Push the run, and start the workflow resend.yml."
    )


def _as_correction(recorded: WorkflowRun) -> WorkflowRun:
    """Present this job as the run's next attempt. The HUD keeps a row for each job id, and shows the last attempt."""
    current = _workflow_run()
    if current.job_id in (None, recorded.job_id):
        raise UsageError("A correction needs a job of its own.", "Start resend.yml with `correct`.")
    attempt = int(recorded.attempt) + 1 if recorded.attempt.isdecimal() else 2
    return replace(recorded, url=current.url, attempt=str(attempt), job_id=current.job_id)


def _why_withheld(run: Run) -> str | None:
    """Say why the run's result is not known well enough to send, or return None if it is."""
    record = run.record
    if run.is_missing:
        return "left no record"
    if record.conclusion == Conclusion.RUNNING:
        return "has not ended"
    if not run.is_whole and record.conclusion != Conclusion.CANCELLED:
        return "lacks the record of a shard"
    return None


def send_nightly(context: Context, runs: Sequence[Run], correct: bool = False) -> list[Receipt]:
    """Send each job's result, and keep its receipt. If any is not a full run of its commit, none is sent."""
    for run in runs:
        if partial := run.record.provenance.why_partial():
            raise UsageError(f"Run {run.record.id} {partial[0]}, so it is not a nightly's result.", "Leave out --hud.")
    receipts = []
    for run in runs:
        record = run.record
        if record.conclusion == Conclusion.SKIPPED:
            context.progress.say(f"The {record.category} run was skipped, so the HUD is told nothing.")
            continue
        if reason := _why_withheld(run):
            context.progress.warn(f"The {record.category} job {reason}, so the HUD is told nothing.")
            continue
        job = crcr.Job(
            job_name(context.for_run(run).config, record.category),
            _HUD_CONCLUSIONS.get(record.conclusion, "failure"),
            record.started,
            record.finished or record.started,
            None if record.is_build else record.counts,
            record.failures,
        )
        workflow_run = _workflow_run(record.workflow_run)
        body = crcr.nightly_callback(record.sha, _as_correction(workflow_run) if correct else workflow_run, job)
        timed_out = any(step.ran_out_of_time for step in record.steps)
        delivery = crcr.send(web_for_publishing(context, run), context.options.config_dir, body)
        receipts.append(
            Receipt(record.id, record.platform, job.name, record.started, timed_out, delivery.status, delivery.detail)
        )
        write_atomically(receipt_path(context.home, record.id), msgspec.json.encode(receipts[-1]))
    return receipts


def pull_request_dispatch() -> dict[str, Any] | None:
    """Read what the relay sent to start this workflow. It is None if something else started it."""
    if os.environ.get("GITHUB_EVENT_NAME") != "repository_dispatch":
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        dispatch: dict[str, Any] = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["client_payload"]
        if {"event_type", "delivery_id", "payload"} <= set(dispatch):
            return dispatch
    raise UsageError("This workflow's event is not a dispatch from PyTorch's relay.", "Check who sent it.")


def send_pull_request(context: Context, dispatch: dict[str, Any], runs: Sequence[Run] | None) -> Receipt:
    """Send the result of a pull request's job, or with `runs` of None, the news that it has started.

    The job succeeds only if a test run did, so one that died early is a failure.
    """
    records = [run.record for run in runs or ()]
    conclusion = worst(record.conclusion for record in records)
    if conclusion in (Conclusion.SUCCESS, Conclusion.SKIPPED) and all(r.is_build for r in records):
        conclusion = Conclusion.ERROR
    name = f"{_names(context.config).name} / {_PULL_REQUEST_JOB}"
    started = min((record.started for record in records), default=now())
    job = crcr.Job(name, None, started, None)
    if runs is not None:
        counts = sum((record.counts for record in records), Counts())
        failures = [case for record in records for case in record.failures]
        job = crcr.Job(name, _HUD_CONCLUSIONS.get(conclusion, "failure"), started, now(), counts, failures)
    body = crcr.pull_request_callback(dispatch, _workflow_run(), job)
    delivery = crcr.send(web_for_publishing(context), context.options.config_dir, body)
    return Receipt(context.group, context.config.name, name, started, False, delivery.status, delivery.detail)
