"""What GitHub Actions tells a step, and how a step answers."""

import os
import re
import secrets
from pathlib import Path

from torchrepro.model.record import WorkflowRun


def current_workflow_run() -> WorkflowRun | None:
    env = os.environ.get
    if not re.fullmatch("[0-9]{1,20}", run_id := env("GITHUB_RUN_ID", "")):
        return None
    url = f"{env('GITHUB_SERVER_URL', '')}/{env('GITHUB_REPOSITORY', '')}/actions/runs/{run_id}"
    return WorkflowRun(env("GITHUB_WORKFLOW", ""), url, run_id, env("GITHUB_RUN_ATTEMPT") or "1")


def workflow_group() -> str | None:
    """The jobs of one workflow run belong together, and so do their later attempts."""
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
