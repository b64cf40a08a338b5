"""Send a job's result to PyTorch's Cross-Repository CI Relay (CRCR), which feeds the HUD.

CRCR calls such a request a *callback*. It has the job's counts, the messages and tracebacks of as many failed tests as
fit in 250 kB, and a link to the log. The job proves who it is with an OIDC token from GitHub Actions.
"""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct

from torchrepro.config.services import load_services
from torchrepro.model.record import Case, Counts, WorkflowRun
from torchrepro.model.testid import TestId
from torchrepro.publish.hud.receipts import DeliveryStatus
from torchrepro.util.text import first_line
from torchrepro.util.web import NoAnswer, Web

UPSTREAM = "pytorch/pytorch"
AUDIENCE = "pytorch-cross-repo-ci-relay"
PAUSES = (1.0, 5.0, 20.0, 45.0)  # The rate limit is over a sliding minute, and counts refusals.
_TIMEOUT = (10, 70)  # The relay may spend 47 s on the HUD.
# What the HUD keeps of the failed tests.
_MESSAGE_LENGTH, _TRACEBACK_LENGTH, _DETAILS_BYTES = 1024, 4096, 250_000


@dataclass(frozen=True)
class Job:
    """A job as the HUD shows it."""

    name: str
    conclusion: str | None  # GitHub's word. None while it runs.
    started: datetime
    completed: datetime | None
    counts: Counts | None = None
    failures: Sequence[Case] = ()


class Delivery(Struct, frozen=True):
    """What became of a callback. `detail` explains any status but "sent"."""

    status: DeliveryStatus
    detail: str = ""


def _moment(when: datetime | None) -> str | None:
    return when.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if when else None


def _workflow(run: WorkflowRun, job: Job) -> dict[str, Any]:
    workflow: dict[str, Any] = {
        "schema_version": "1",
        "status": "completed" if job.conclusion else "in_progress",
        "conclusion": job.conclusion,
        "name": run.name,
        "url": run.url,
        "run_id": run.id,
        "run_attempt": run.attempt,
        "job_name": job.name,
        "check_run_id": run.job_id or f"{run.id}-{run.attempt}",
        "started_at": _moment(job.started),
        "completed_at": _moment(job.completed),
    }
    if counts := job.counts:
        results = {"passed": counts.passed + counts.flaky, "failed": counts.failed, "skipped": counts.skipped}
        workflow["test_results"] = {**results, "total": sum(results.values())}
    if job.failures:
        workflow["failed_tests_detail"] = _details(job.failures)
    return workflow


def _details(failures: Sequence[Case]) -> list[dict[str, Any]]:
    """Describe as many of the failed tests as the HUD keeps."""
    details, room = [], _DETAILS_BYTES
    for case in failures:
        classname, name = TestId.parse(case.id).as_junit()
        if not name:  # A file that failed as a whole.
            classname, name = "", classname
        detail = {
            "name": f"{name} [{case.variant}]" if case.variant else name,
            "classname": classname,
            "message": case.message[:_MESSAGE_LENGTH],
            "stacktrace": case.details[-_TRACEBACK_LENGTH:],
            "duration": case.seconds,
        }
        room -= len(json.dumps(detail)) + len(", ")
        if room < 0:
            break
        details.append(detail)
    return details


def nightly_callback(sha: str, run: WorkflowRun, job: Job, event_type: str = "nightly") -> dict[str, Any]:
    """Make the callback for a job that tested a commit on a schedule of our own."""
    payload = {"repository": {"full_name": UPSTREAM}, "head_sha": sha}
    return {"event_type": event_type, "delivery_id": sha, "payload": payload, "workflow": _workflow(run, job)}


def pull_request_callback(dispatch: dict[str, Any], run: WorkflowRun, job: Job) -> dict[str, Any]:
    """Make the callback for a job that the relay asked for. It echoes the relay's dispatch."""
    echo = {key: dispatch[key] for key in ("event_type", "delivery_id", "payload")}
    return {**echo, "workflow": _workflow(run, job)}


class _NoToken(Exception):
    pass


def _mint_token(web: Web) -> str:
    """Ask GitHub Actions for an OIDC token. One lasts only minutes, so each attempt gets its own."""
    url, key = (os.environ.get(f"ACTIONS_ID_TOKEN_REQUEST_{part}") for part in ("URL", "TOKEN"))
    if not (url and key):
        raise _NoToken("There is no OIDC token here. Send it from a workflow job with `id-token: write`.")
    url += ("&" if "?" in url else "?") + urlencode({"audience": AUDIENCE})
    try:
        with web.call("GET", url, token=key, timeout=30) as answer:
            if answer.status_code != 200:
                raise _NoToken(f"GitHub gave no OIDC token (status {answer.status_code}).")
            return str(json.loads(answer.content)["value"])
    except NoAnswer as error:
        raise _NoToken(f"GitHub gave no OIDC token ({error}).") from None
    except (ValueError, KeyError, TypeError):
        raise _NoToken("GitHub gave no OIDC token (its answer is unreadable).") from None


def send(web: Web, config_dir: Path | None, body: dict[str, Any]) -> Delivery:
    """Send a callback, and try again where that can help. A failure is returned, and not raised.

    Sending twice does no harm: the relay answers `duplicate`, or for a pull request 400.
    """
    url = (os.environ.get("CRCR_CALLBACK_URL") or load_services(config_dir).crcr.callback).strip().rstrip("/")
    refused_token = False
    for pause in (*PAUSES, None):
        try:
            with web.call("POST", url, token=_mint_token(web), json=body, timeout=_TIMEOUT) as answer:
                code, text = answer.status_code, answer.text
        except _NoToken as error:
            return Delivery("failed", str(error))
        except NoAnswer as error:
            detail = f"The relay gave no answer ({error})."
            again = error.is_network_fault
        else:
            if code == 200:
                return _accepted(text)
            detail = f"The relay answered {code}: {first_line(text)}"
            again = code == 429 or code >= 500 or (code == 401 and not refused_token)
            refused_token |= code == 401
        if not again or pause is None:
            break
        time.sleep(pause)
    return Delivery("failed", detail)


def _accepted(text: str) -> Delivery:
    """Read the body of a 200 answer, which does not always mean that the result was stored."""
    try:
        reply = json.loads(text)
        if reply.get("status") == "ignored":
            return Delivery("ignored", "The relay stored nothing, because this repository is below level L2.")
        if reply.get("status") == "duplicate":
            return Delivery("duplicate", "The HUD already has a result for this attempt of the job, and keeps it.")
        if reply["ok"] is True:
            return Delivery("sent")
    except (ValueError, KeyError, AttributeError):
        pass
    return Delivery("failed", f"The relay's answer is not a receipt: {first_line(text)}")
