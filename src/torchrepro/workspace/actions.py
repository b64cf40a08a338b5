"""Read what GitHub Actions tells a step through its variables, and set the step's outputs."""

import os
import re
import secrets
from pathlib import Path

from torchrepro.model.record import WorkflowRun


def _number(variable: str) -> str | None:
    value = os.environ.get(variable, "")
    return value if re.fullmatch("[0-9]{1,20}", value) else None


def current_workflow_run() -> WorkflowRun | None:
    """Describe the workflow run that this process is in, if any.

    GitHub sets no variable with the job's id, so our workflows pass it as CHECK_RUN_ID.
    """
    env = os.environ.get
    if not (run_id := _number("GITHUB_RUN_ID")):
        return None
    url = f"{env('GITHUB_SERVER_URL', '')}/{env('GITHUB_REPOSITORY', '')}/actions/runs/{run_id}"
    attempt, job_id = (_number(name) for name in ("GITHUB_RUN_ATTEMPT", "CHECK_RUN_ID"))
    return WorkflowRun(env("GITHUB_WORKFLOW", ""), url, run_id, attempt or "1", job_id)


def workflow_group() -> str | None:
    """Name the group that the runs of all this workflow run's jobs and attempts join. None outside Actions."""
    return f"actions-{run.id}" if (run := current_workflow_run()) else None


def is_workflow_group(group: str) -> bool:
    return group.startswith("actions-")


def is_scheduled() -> bool:
    return os.environ.get("GITHUB_EVENT_NAME") == "schedule"


def set_outputs(**outputs: str) -> None:
    if path := os.environ.get("GITHUB_OUTPUT"):
        end = secrets.token_hex(16)
        with Path(path).open("a", encoding="utf-8") as file:
            file.writelines(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items())
