"""The `report` command."""

import os
from pathlib import Path

from torchrepro.cli.results import Result
from torchrepro.cli.summary import show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.core.errors import InfraError
from torchrepro.core.runs import Run
from torchrepro.core.state import Home
from torchrepro.investigate.lookup import find_runs
from torchrepro.investigate.triage import triage_runs
from torchrepro.pipeline.context import Context
from torchrepro.report.files import append_job_summary, write_report
from torchrepro.report.model import Report


def _default_folder(home: Home, run: Run) -> Path:
    """A run folder that is not ours stays as it is."""
    beside = run.path / "report"
    return beside if beside.resolve().is_relative_to(home.runs.resolve()) else home.state / "reports" / run.record.id


def report_command(context: Context, terminal: Terminal) -> Result:
    """Exits 0 when the report is written, whatever it says."""
    runs = find_runs(context, context.request.run)
    report = Report(triage_runs(context, runs))
    folder = context.request.output or _default_folder(context.home, runs[-1])
    for run in runs:
        show_run(terminal, run)
    try:
        paths = write_report(report, folder)
    except OSError as error:
        raise InfraError(f"The report cannot be written: {error}.", "Name another folder with --output.") from None
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            append_job_summary(report, Path(summary))
        except OSError as error:
            terminal.warn(f"The job summary cannot be written: {error}.")
    terminal.show("", "Report:", *(f"  {path}" for path in paths.values()))
    return Result(0, {"conclusion": report.conclusion, **{form: str(path) for form, path in paths.items()}})
