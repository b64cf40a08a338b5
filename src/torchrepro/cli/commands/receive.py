"""The `receive` command: show a partner's result from the relay, and forward it to the HUD if the relay allows."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.github.client import server_url
from torchrepro.model.record import Counts, WorkflowRun
from torchrepro.publish.hud.crcr import Job, nightly_callback, send
from torchrepro.relay.messages import Envelope, read_result
from torchrepro.report.markdown import code_block
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import web_for_publishing


def run(context: Context, terminal: Terminal) -> Result:
    envelope = _read_event(context.workspace.cwd, terminal)
    result, relay = envelope.result, envelope.relay
    run, job = _as_partner_job(envelope, server_url(context.options.config_dir))
    withheld = result.unfit_for_hud if relay.forward_to_hud else "the relay did not allow it"
    if withheld:
        status, detail = "withheld", withheld
    else:
        body = nightly_callback((result.delivery_id or "").lower(), run, job, result.event_type or "nightly")
        delivery = send(web_for_publishing(context), context.options.config_dir, body)
        status, detail = delivery.status, first_line(delivery.detail, 500)
    facts = {
        "Job": job.name,
        "Workflow": result.workflow_name,
        "Conclusion": job.conclusion,
        "Commit": result.delivery_id,
        "Test cases": job.counts,
        "Run": result.run_id and run.url,
        "HUD": f"{status}: {detail}" if detail else status,
    }
    _show("\n".join(f"{label + ':':<12}{value}" for label, value in facts.items() if value), terminal)
    if status in ("ignored", "failed"):
        terminal.workflow_command("warning", "The result is not on the HUD.")
    document = {**msgspec.to_builtins(envelope), "job_name": job.name, "hud": {"status": status, "detail": detail}}
    return Result(InfraError.exit_code if status == "failed" else 0, document)


def _read_event(cwd: Path, terminal: Terminal) -> Envelope:
    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        raise UsageError("GITHUB_EVENT_PATH is not set.", "Set it to the JSON file of an external-ci-result event.")
    try:
        payload = json.loads(user_path(cwd, path).read_bytes())["client_payload"]
        # The old form is the sender's own body, with `source_repo` at its top: nothing in it may ask for the HUD.
        if "source_repo" in payload:
            payload = {"result": read_result(payload), "relay": {"source_repo": payload["source_repo"]}}
        return msgspec.convert(payload, Envelope)
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        # This can quote the sender, so it is printed while workflow commands are still switched off.
        terminal.warn(first_line(f"{type(error).__name__}: {error}", 400))
        raise UsageError(f"{path} holds no valid result.", "docs/reference/json.md lists the fields.") from None


def _as_partner_job(envelope: Envelope, server: str) -> tuple[WorkflowRun, Job]:
    """Describe the result as a job. The HUD attributes it to us, so both of its names start with the partner's."""
    result, repository = envelope.result, envelope.relay.source_repo
    prefix = f"external ({repository.lower()})"
    url = f"{server}/{repository}/actions/runs/{result.run_id}"
    completed = result.completed_at or max(filter(None, (datetime.now(UTC), result.started_at)))
    counts = Counts(**msgspec.structs.asdict(result.test_results)) if result.test_results else None
    return (
        WorkflowRun(
            f"{prefix} / {result.workflow_name or 'ci'}", url, str(result.run_id), str(result.run_attempt or 1)
        ),
        Job(
            f"{prefix} / {result.job_name or 'results'}",
            result.conclusion or result.status,
            result.started_at or completed,
            completed,
            counts,
        ),
    )


def _show(text: str, terminal: Terminal) -> None:
    terminal.show(text)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(f"## A partner's result\n\n{code_block(text)}\n")
        except OSError as error:
            terminal.warn(f"The job summary cannot be written: {error}.")
