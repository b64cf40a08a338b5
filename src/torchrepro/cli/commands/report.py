"""The `report` command: write a run's report, and send it wherever the options ask."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from torchrepro.cli.hud import tell_hud
from torchrepro.cli.jobs import try_to_publish
from torchrepro.cli.rendered import show_markdown
from torchrepro.cli.results import Result, worst_code
from torchrepro.cli.summary import annotate, show_run, show_verdict
from torchrepro.cli.terminal import Terminal
from torchrepro.model.run import Run
from torchrepro.options.runs import HudOptions, LookupOptions, ReportOptions
from torchrepro.options.workspace import ExitOptions, JobOptions, OutputOptions
from torchrepro.publish.issues.draft import write_drafts
from torchrepro.publish.notify.notice import Notice
from torchrepro.report.bisect_markdown import host_folders
from torchrepro.report.digest import Digest, read_digest
from torchrepro.report.files import append_job_summary, write_report
from torchrepro.report.markdown import digest_blocks
from torchrepro.report.model import Report
from torchrepro.store.local import open_local
from torchrepro.store.lookup import NoRun, find_runs
from torchrepro.triage.triage import triage_runs
from torchrepro.util.errors import Conclusion, InfraError, TorchreproError
from torchrepro.util.state import Home
from torchrepro.workspace.context import Context
from torchrepro.workspace.run_config import with_settings_of
from torchrepro.workspace.web import web_for_publishing


def _default_folder(home: Home, run: Run) -> Path:
    """Return the folder for the report: inside the run's own, unless that is not ours to change."""
    beside = run.path / "report"
    return beside if beside.resolve().is_relative_to(home.runs.resolve()) else home.state / "reports" / run.record.id


def _with_config_of(context: Context, run: Run) -> Context:
    """Switch to the run's config, which also says where the HUD, GitHub and the mail server are."""
    folder = with_settings_of(run, context.options, context.workspace).config_dir
    return context.using(replace(context.options, config_dir=folder))


def _notify(
    context: Context, options: ReportOptions, terminal: Terminal, notice: Notice, run: Run | None = None
) -> dict[str, Any]:
    """Send the notifications that were asked for, and return the JSON keys."""
    if not options.notify_email and options.notify_webhook is None:
        return {}
    from torchrepro.publish.notify import delivery

    web, senders = web_for_publishing(context, run), {}
    if options.notify_email:
        senders["email"] = partial(delivery.mail, web, notice, options.notify_email, context.options.config_dir)
    if options.notify_webhook is not None:
        senders["webhook"] = partial(delivery.post, web, notice, options.notify_webhook, options.webhook_format)
    if options.notify_on == "new-failures" and not notice.is_news:
        terminal.show("Nothing is new, so nobody is notified.")
        return {"notifications": dict.fromkeys(senders, "not-needed")}
    statuses = {}
    for channel, send in senders.items():
        try:
            send()
            statuses[channel] = "sent"
            terminal.show(f"Notified by {channel}.")
        except TorchreproError as error:
            statuses[channel] = "failed"
            message = f"The {channel} notification failed. {error.cause} {error.fix}"
            terminal.warn(message)
            terminal.workflow_command("warning", message)
    return {"notifications": statuses}


def _file_issues(
    context: Context, terminal: Terminal, report: Report, repository: str | None
) -> tuple[int, dict[str, Any]]:
    """File and update the culprits' issues for --file-issues, and return an exit code and the JSON keys."""
    if repository is None:
        return 0, {}
    from torchrepro.publish.issues.tracker import file_issues

    code, filed = 0, []
    try:
        for issue in file_issues(context, report, repository):
            terminal.show(f"Issue of {issue.commit[:12]}, {issue.action}: {issue.url}")
            filed.append(issue)
    except TorchreproError as error:
        message = f"The issues of {repository} are not up to date. {error.cause} {error.fix}"
        terminal.warn(message)
        terminal.workflow_command("error", message)
        code = error.exit_code
    return code, {"issues": msgspec.to_builtins(filed)}


def run(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    jobs: JobOptions,
    options: ReportOptions,
    output: OutputOptions,
    exits: ExitOptions,
) -> Result:
    """Report a run. It exits 0 when the result is complete, red or green, and all that was to be sent has arrived."""
    try:
        report, code, document = _report(context, terminal, lookup, jobs.category, options.to_hud, exits)
    except TorchreproError as error:  # A night that left no record needs telling most of all.
        _notify(context, options, terminal, Notice.of_error(error))
        raise
    # Notifications go first, so that a full disk cannot stop them.
    context = _with_config_of(context, report.jobs[-1][0])
    document |= _notify(context, options, terminal, Notice.of(report), report.jobs[-1][0])
    is_incomplete = report.conclusion in (Conclusion.ERROR, Conclusion.RUNNING, Conclusion.CANCELLED)
    if (is_incomplete or "failed" in document.get("notifications", {}).values()) and not exits.no_fail_on_error:
        code = worst_code([code, InfraError.exit_code])
    filing_code, filed = _file_issues(context, terminal, report, options.file_issues)
    paths = _write(context, terminal, report, output.output or _default_folder(context.home, report.jobs[-1][0]))
    return Result(worst_code([code, filing_code]), document | filed | paths)


def _report(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    category: str | None,
    hud: HudOptions,
    exits: ExitOptions,
) -> tuple[Report, int, dict[str, Any]]:
    """Find the runs, push them, tell the HUD, and show them. Return the report, an exit code and the JSON keys."""
    try:
        runs = find_runs(context, lookup.run, category)
    except NoRun:
        tell_hud(context, terminal, [], hud)  # A pull request's job was announced, and has to be ended.
        raise
    context, codes = _with_config_of(context, runs[-1]), []
    if context.options.push:
        ids = [run_id for run in runs if not run.is_missing for run_id in run.record.merged_from or [run.record.id]]
        own = [
            open_local(context.home, context.home.runs / run_id)
            for run_id in ids
            if (context.home.runs / run_id).exists()
        ]
        codes += [try_to_publish(context.for_run(run), terminal, run) for run in own]
        runs = find_runs(context, lookup.run, category)
    # Before the triage, which needs more to be in order than the HUD does.
    code, sent = tell_hud(context, terminal, runs, hud)
    triaged = triage_runs(context, runs, lookup.against, category)
    of_ci = [(run, triage) for run, triage in triaged if run.record.purpose == "ci"]
    report = Report(triaged, exits.allow_failures, read_digest(context, of_ci, lookup.run))
    for run in runs:
        if terminal.quiet:
            show_verdict(terminal, run.record)
            annotate(terminal, run.record, exits.allow_failures and run.record.conclusion == Conclusion.FAILURE)
        else:
            show_run(terminal, run, with_steps=True)
    if not terminal.quiet:
        show_markdown(terminal, digest_blocks(Digest(report.digest.blamed)))
    elif report.digest.counts:
        terminal.show(f"The report names {' and '.join(report.digest.counts)}.")
    if report.why_partial and report.conclusion == Conclusion.SUCCESS:
        terminal.tell(f"{report.title}.", "yellow")
    partial = {"doubts": report.why_partial} if report.why_partial else {}
    return report, worst_code([code, *codes]), {"conclusion": report.conclusion, **partial, **sent}


def _write(context: Context, terminal: Terminal, report: Report, folder: Path) -> dict[str, Any]:
    try:
        paths = write_report(report, folder)
        drafts = write_drafts(report.digest.culprits, folder, host_folders(context))
    except OSError as error:
        raise InfraError(f"The report cannot be written: {error}.", "Name another folder with --output.") from None
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            append_job_summary(report, Path(summary))
        except OSError as error:
            terminal.warn(f"The job summary cannot be written: {error}.")
    terminal.show("", "Report:", *(f"  {path}" for path in paths.values()))
    if drafts:
        terminal.show("Drafts for upstream, which are not sent:", *(f"  {path}" for path in drafts))
    return {form: str(path) for form, path in paths.items()} | ({"drafts": [*map(str, drafts)]} if drafts else {})
