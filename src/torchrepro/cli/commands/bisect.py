"""The `bisect` command: search for the commits behind some failures, and show the answers."""

from dataclasses import replace

import msgspec

from torchrepro.bisect import project_request as projects
from torchrepro.bisect import questions
from torchrepro.bisect.builds.request import bisect_build, choose_build, keep_build_answer
from torchrepro.bisect.by_hand import keep_answers
from torchrepro.bisect.direction import directed
from torchrepro.bisect.driver import BisectResult, bisect, budget_of
from torchrepro.bisect.questions import Question
from torchrepro.bisect.versions.driver import bisect_versions
from torchrepro.bisect.versions.request import VersionRequest, look_up, versions_named
from torchrepro.cli import estimates
from torchrepro.cli.rendered import show_markdown
from torchrepro.cli.results import Result, exit_code
from torchrepro.cli.summary import show_commands, show_ending
from torchrepro.cli.terminal import Terminal
from torchrepro.model.listing import local_listings
from torchrepro.model.record import BUILD, CHECK
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions, CaseOptions, LookupOptions
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.report.bisect_markdown import findings_blocks, host_folders
from torchrepro.report.bisect_page import FINDINGS_FILE, write_page
from torchrepro.store.lookup import find_runs
from torchrepro.util.errors import EXIT_CODES, Conclusion, TorchreproError, UsageError
from torchrepro.util.state import write_atomically
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in

_RESUMES = "Every verdict so far is kept. The same command goes on from here."
_METRIC_RESUMES = "The images are kept. The same command uses them, and measures afresh."


def run(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    jobs: JobOptions,
    wanted: CaseOptions,
    options: BisectOptions,
    how: RunOptions,
) -> Result:
    if not how.build and (answered := _of_a_project(context, terminal, lookup.run, jobs.category, wanted, options)):
        return answered
    if names := versions_named(context, options, bool(lookup.run or wanted.test or how.build)):
        return _between_versions(context, terminal, look_up(context, options, jobs.category, names))
    if context.options.python:
        raise UsageError("--python applies to a search between versions, with no --platform.", "Leave out one of them.")
    request = (context, lookup.run, jobs.category, wanted, options)
    context, asked = (context, []) if how.build else questions.choose(*request)
    if of_build := not asked and choose_build(*request, is_asked=how.build):
        context, asked = of_build[0], [of_build[1]]
    if not asked:
        why = "That run has no new failure. --test names any test, and --flaky takes newly flaky ones."
        return _nothing_to_bisect(terminal, why)
    asked = directed(context, asked, options)
    if context.options.dry_run:
        if of_build:
            return estimates.of_build(context, terminal, *asked)
        return estimates.of_commits(context, terminal, asked, options)
    return _answer(context, terminal, asked, options)


def _of_a_project(
    context: Context,
    terminal: Terminal,
    name: str | None,
    category: str | None,
    wanted: CaseOptions,
    options: BisectOptions,
) -> Result | None:
    """Bisect a project between the ends that are named, or from its run on a --torch. None for any other request."""
    has_ends = options.good or options.bad or options.project_good or options.project_bad
    has_ends = has_ends or options.command or options.script
    if context.options.project and has_ends and not name:
        context = projects.at_its_bad_end(context, options)
    elif (
        (name or not has_ends or options.project_good)
        and not options.bad
        and (run := _project_on_torch(context, name, category))
    ):
        if (restated := projects.as_versions(context, run, wanted, options)) is None:
            return _nothing_to_bisect(terminal, f"No test failed in run {run.record.id}.")
        (context, wanted, options), category = restated, run.record.category
    else:
        return None
    questions.check_request(None, wanted, options)
    names = versions_named(context, options, has_run_or_tests=False)
    if context.options.dry_run:
        return estimates.of_project(terminal)
    terminal.quiet = terminal.hides_test_steps = True
    side = projects.VersionsSide.of(look_up(context, options, category, names)) if names else None
    asked = side.questions(wanted) if side else projects.between_commits(context, category, wanted, options)
    if not asked:
        return _nothing_to_bisect(terminal, "None of the project's tests fails on the bad end.")
    if side is None:
        return _answer(context, terminal, directed(context, questions.keyed(context, asked), options), options)
    with terminal.pinning():
        outcome = bisect(side.request.shelf.context, questions.keyed(context, asked), options, side.search)
    return _shown(context, terminal, outcome, options)


def _project_on_torch(context: Context, name: str | None, category: str | None) -> Run | None:
    """Find the run that is meant, if it tested a project on a --torch."""
    if not any(listing.suite_key for listing in local_listings(context.home)):  # That spares most calls the lookup.
        return None
    try:
        runs = find_runs(context, name, category)
    except UsageError:  # The request may need no run. If it does, that error comes again.
        return None
    record = runs[-1].record
    is_project = record.image.torch and commit_in(runs[-1]) and record.category != CHECK
    return runs[-1] if is_project and context.for_run(runs[-1]).config.suite.external else None


def _nothing_to_bisect(terminal: Terminal, why: str) -> Result:
    terminal.tell(why)
    return Result(EXIT_CODES[Conclusion.SKIPPED], {"results": [], "compiles": 0, "probes": 0})


def write_findings(context: Context, outcome: BisectResult) -> list[str]:
    """Write any findings into the run's folder, and return the blocks of their Markdown."""
    budget, run = outcome.budget, outcome.run
    blocks = findings_blocks(outcome.findings, budget.compiles, budget.probes, host_folders(context))
    if outcome.findings:
        write_atomically(run.path / "bisect.md", ("\n\n".join(blocks) + "\n").encode())
        write_atomically(run.path / FINDINGS_FILE, msgspec.json.encode(outcome.findings))
        write_page(run, outcome.findings)
    return blocks


def search(context: Context, terminal: Terminal, asked: list[Question], options: BisectOptions) -> BisectResult:
    """Run the bisection, with its test output hidden."""
    terminal.quiet = terminal.hides_test_steps = True
    # Its builds of --good and --bad must not become the `last` run, from which the same command starts again.
    with terminal.pinning():
        context = replace(context, purpose="bisect")
        if asked[0].category == BUILD:
            return bisect_build(context, asked[0], budget_of(context, options))
        return bisect(context, asked, options)


def _answer(context: Context, terminal: Terminal, asked: list[Question], options: BisectOptions) -> Result:
    """Bisect, store the answers, and show them."""
    outcome = search(context, terminal, asked, options)
    try:
        if asked[0].category == BUILD:
            keep_build_answer(context, asked[0], outcome.findings)
        else:
            keep_answers(context, asked, outcome.findings, options)
    except TorchreproError as error:  # The answer is still shown.
        terminal.warn(f"Reports will not show this answer. {error}")
    return _shown(context, terminal, outcome, options)


def _between_versions(context: Context, terminal: Terminal, request: VersionRequest) -> Result:
    if context.options.dry_run:
        return estimates.of_versions(terminal, request)
    terminal.quiet = terminal.hides_test_steps = True
    with terminal.pinning():
        outcome = bisect_versions(request)
    return _shown(context, terminal, outcome, request.options)


def _shown(context: Context, terminal: Terminal, outcome: BisectResult, options: BisectOptions) -> Result:
    """Write the findings into the run's folder, and show them."""
    budget, run = outcome.budget, outcome.run
    blocks = write_findings(context, outcome)
    if outcome.findings:
        show_markdown(terminal, findings_blocks(outcome.findings, budget.compiles, budget.probes, folders=None))
        for line in dict.fromkeys(finding.next_command for finding in outcome.findings if finding.next_command):
            show_commands(terminal, "\nTo search the other way round:", line)
        terminal.say(f"Saved as {run.path / 'bisect.md'}, to paste into an issue, and as bisect.html.")
    else:
        show_ending(terminal, run.record, "", run.record.reason)
        terminal.tell(_METRIC_RESUMES if options.metric else _RESUMES, "yellow")
        terminal.say(f"Record: {run.path}")
    document = {
        "results": msgspec.to_builtins(outcome.findings),
        "compiles": budget.compiles,
        "probes": budget.probes,
        "conclusion": run.record.conclusion,
        "reason": run.record.reason,
        "out_of_budget": budget.ran_out,
        "markdown": "\n\n".join(blocks) + "\n",
        "path": str(run.path),
    }
    return Result(exit_code(run, ExitOptions(), dry_run=False), document)
