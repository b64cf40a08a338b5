"""File a night's issues, and show what became of them."""

from typing import Any

import msgspec

from torchrepro.cli.terminal import Terminal
from torchrepro.report.model import Report
from torchrepro.util.errors import TorchreproError
from torchrepro.workspace.context import Context


def keep_issues(
    context: Context, terminal: Terminal, report: Report, repository: str | None
) -> tuple[int, dict[str, Any]]:
    if repository is None:
        return 0, {}
    from torchrepro.publish.issues.tracker import file_issues

    code, filed = 0, []
    try:
        for issue in file_issues(context, report, repository):
            terminal.show(f"Issue of {issue.commit[:12]}, {issue.action}: {issue.url}")
            filed.append(issue)
    except TorchreproError as error:
        code, message = error.exit_code, f"The issues of {repository} are not up to date. {error.cause} {error.fix}"
        terminal.warn(message)
        terminal.workflow_command("error", message)
    return code, {"issues": msgspec.to_builtins(filed)}
