"""The `repro` command: run a run's failures again, and say of each whether it reproduces."""

from dataclasses import replace

import msgspec
from rich.text import Text

from torchrepro.cli.results import Result, exit_code, worst_code
from torchrepro.cli.summary import caveat, show_dry_run, show_ending, show_notes
from torchrepro.cli.terminal import Terminal
from torchrepro.images.under_test import with_setting
from torchrepro.model.record import CHECK
from torchrepro.model.run import Run
from torchrepro.model.testid import EXTERNAL
from torchrepro.options.runs import CaseOptions, LookupOptions, ReproOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.repro.cases import tests_of_run
from torchrepro.repro.repro import Reproduction, reproduce
from torchrepro.util.errors import EXIT_CODES, Conclusion, worst
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in
from torchrepro.workspace.reproduce import line_of


def run(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    jobs: JobOptions,
    wanted: CaseOptions,
    options: ReproOptions,
) -> Result:
    dry_run = context.options.dry_run
    chosen = tests_of_run(context, lookup.run, jobs.category, wanted)
    terminal.hides_test_steps = not options.full  # The verdicts count the attempts.
    runs: list[Run] = []
    results: list[Reproduction] = []
    shells: list[list[str]] = []
    for original, cases in chosen:
        if not (cases or (options.full and original.record.image.id)):
            continue
        if original.record.counts.failed > len(cases) and not wanted.test:
            terminal.warn(
                f"This copy of the run lists only {len(cases):,} of its {original.record.counts.failed:,} failures."
            )
        run, found = reproduce(with_setting(context.for_run(original), original), original, cases, options)
        runs.append(run)
        results += found
        shells += [_shell_words(context, original, lookup.run)] * len(found)
        if run.record.conclusion == Conclusion.CANCELLED:
            break
    if not runs:
        ended = ", ".join(f"{run.record.category} ended in {run.record.conclusion}" for run, _ in chosen)
        terminal.tell(f"No test failed ({ended}), so there is nothing to repeat. --full runs every command.")
        return Result(EXIT_CODES[Conclusion.SKIPPED], {"conclusion": Conclusion.SKIPPED, "results": [], "runs": []})
    for run in runs:
        if dry_run:
            show_dry_run(terminal, run)
        else:
            _show_ending(terminal, run, options.full)
    edited = any(run.record.image.id not in {step.image for step in run.record.steps} for run in runs)
    edited |= bool(context.options.project) and {*map(commit_in, runs)} != {commit_in(run) for run, _ in chosen}
    for result, shell in zip(results, shells, strict=True):
        show_reproduction(terminal, result, edited)
        _show_pollution(terminal, result, shell)
    document = {
        "conclusion": worst(run.record.conclusion for run in runs),
        "results": msgspec.to_builtins(results),
        "differences": list(dict.fromkeys(line for run in runs for line in run.record.differences)),
        "runs": [run.document() for run in runs],
    }
    return Result(worst_code([exit_code(run, ExitOptions(), dry_run) for run in runs]), document, tuple(runs))


def _show_ending(terminal: Terminal, run: Run, is_full: bool) -> None:
    record = run.record
    terminal.show()
    show_notes(terminal, record)
    terminal.show(f"Record: {run.path}")
    if record.conclusion != Conclusion.SUCCESS and (is_full or record.conclusion != Conclusion.FAILURE):
        show_ending(terminal, record, caveat(record), record.reason)
    elif caveat(record):  # Each test's own verdict follows.
        terminal.show(f"Results{caveat(record)}:", style="yellow")


def show_reproduction(terminal: Terminal, result: Reproduction, edited: bool = False) -> None:
    """Show one test's verdict, with how often it failed."""
    scopes = {"alone": result.alone, "runs" if result.category == CHECK else "with its file": result.with_file}
    counts = "; ".join(
        f"failed {tally.failures} of {tally.runs} {scope}" for scope, tally in scopes.items() if tally.runs
    )
    passed = result.verdict == "not-reproduced"
    verdict = (
        "passes with your edits" if passed and edited else result.verdict.replace("not-", "not ").replace("g-", "g ")
    )
    name = first_line(f"{result.test} [{result.variant}]" if result.variant else result.test, 500)
    line = Text(terminal.wrapped(f"{verdict}: {name} ({counts or 'skipped, or not found'})"))
    line.stylize("bold green" if passed else "bold red", 0, len(verdict))
    terminal.show(line)
    if result.message:
        terminal.quote(first_line(result.message), indent=2)


def _shell_words(context: Context, run: Run, name: str | None) -> list[str]:
    """Return the arguments of `shell` for this run. An id outlasts `last`, but does not find a run's zip or folder."""
    where = run.record.id if run.is_own or name is None else name
    options = replace(context.options, sha=None, timeout=None).repeated()  # A shell has no time limit.
    return [where, "--category", run.record.category, *options]


def _show_pollution(terminal: Terminal, result: Reproduction, shell: list[str]) -> None:
    """Show the tests that make this one fail when they run before it, and how to see that."""
    for number, test in enumerate(result.polluted_by):
        terminal.show(f"  {'together with' if number else 'Polluted by'} {first_line(test, 500)}", style="bold")
    if result.note:
        terminal.tell(f"  {result.note}")
    if result.command:
        is_external = result.test.startswith(EXTERNAL)
        terminal.show(
            f"  To see it, run this at the root of {'the suite' if is_external else 'a checkout'}:",
            f"    {result.command}",
            "  To get there in the image:",
            f"    {terminal.spell(line_of('shell', *shell, '--test', result.test))}",
            *([] if is_external else ["    cd .."]),
        )
