"""The `bisect` command: search for the commits behind some failures, and show the answers."""

from dataclasses import replace
from math import ceil, log2
from typing import Any

import msgspec

from torchrepro.bisect import project_request as projects
from torchrepro.bisect import questions
from torchrepro.bisect.builds.request import bisect_build, choose_build, keep_build_answer
from torchrepro.bisect.by_hand import keep_answers
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.direction import directed
from torchrepro.bisect.driver import BisectResult, bisect, budget_of
from torchrepro.bisect.questions import Question
from torchrepro.bisect.versions.driver import bisect_versions, most_installs
from torchrepro.bisect.versions.request import VersionRequest, look_up, versions_named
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
from torchrepro.triage.broken_build import failure_of
from torchrepro.util.errors import EXIT_CODES, Conclusion, TorchreproError, UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in

_FAILURE_RUNS = "A steady failure takes about 30 test runs, and a rare one 500."
_METRIC_RUNS = "An exact number takes about 40 runs, and a noisy one 250."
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
        return _estimate_build(context, terminal, *asked) if of_build else _estimate(context, terminal, asked, options)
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
        terminal.tell("It installs the project on the bad end, runs it there, and then crosses the ends.")
        return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": []})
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
        return _estimate_versions(terminal, request)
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


def _estimate_versions(terminal: Terminal, request: VersionRequest) -> Result:
    """Say what a search between versions would install, for --dry-run."""
    good, bad = request.good, request.bad
    line = [stop.label for stop in ([good, *request.releases_between(good, bad), bad] if good else [bad])]
    if good:
        terminal.tell(f"It installs up to {most_installs(len(line))} of these, and some nights: {', '.join(line)}.")
    else:
        terminal.tell(f"It installs {bad.label}, and then earlier releases until one is good.")
    terminal.show(f"They get Python {request.shelf.python}. Nothing is compiled.")
    estimate = {"test": request.check and request.check.name, "versions": line, "python": request.shelf.python}
    return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": [estimate]})


def _estimate_build(context: Context, terminal: Terminal, question: Question) -> Result:
    """Say what the bisection of a build would cost, for --dry-run."""
    bad = question.bad
    good = question.good.sha if question.good else context.mirror.previous_source(bad.sha)
    commits = CommitRange.between(context, good or bad.sha, bad.sha)
    native, target = sum(commits.native), failure_of(bad.run).part.target if bad.run else ""
    compiles = {"python": 0, "native": ceil(log2(max(native, 1))) + 1}
    terminal.tell(f"build: {plural(commits.last, 'commit')}, of which {native} need a compile.")
    what = first_line(target) or "the part that fails, which a build of the bad end shows first"
    terminal.show(
        f"  It builds only {what}.",
        f"  That takes up to about {plural(compiles['native'], 'commit')}, and 8 more runs for the proof.",
    )
    estimate = {"test": BUILD, "commits": commits.last, "native_commits": native, "compiles": compiles}
    return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": [estimate]})


def _estimate(context: Context, terminal: Terminal, asked: list[Question], options: BisectOptions) -> Result:
    """Say what a bisection would cost, for --dry-run."""
    estimates: list[dict[str, Any]] = []
    for question in asked:
        good = question.good.sha if question.good else context.mirror.previous_source(question.bad.sha)
        commits = CommitRange.between(context, good or question.bad.sha, question.bad.sha)
        native = sum(commits.native)
        compiles = {"python": min(native, 1), "native": ceil(log2(max(native, 1)))}
        estimates.append(
            {"test": question.target.id, "commits": commits.last, "native_commits": native, "compiles": compiles}
        )
        terminal.tell(f"{question.target.id}: {plural(commits.last, 'commit')}, of which {native} need a compile.")
        if supply_of(context).compiles and native:
            terminal.show(
                f"  A Python change takes no compile to find, and up to {compiles['python']} to confirm.",
                f"  A C++ change takes about {plural(compiles['native'], 'compile')}, or fewer with stored images.",
                "  One more shows that its break lasts to the bad end.",
            )
    if supply_of(context).has_one_image:
        terminal.tell("Nothing is compiled. It tries each commit's Python on this image's binaries.")
    elif not supply_of(context).compiles:
        terminal.tell(
            "Nothing is compiled. It installs the good and the bad wheel, and one more each time it halves the range."
        )
    else:
        terminal.show("The good and the bad commit are built first, if they have no image.")
    terminal.show(_METRIC_RUNS if options.metric else _FAILURE_RUNS)
    return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": estimates})
