"""The command shell."""

from torchrepro.cli.commands.repro import tests_of_run
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.investigate.shell import open_shell
from torchrepro.options.investigation import CaseOptions, LookupOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal, lookup: LookupOptions, jobs: JobOptions, wanted: CaseOptions) -> Result:
    chosen = tests_of_run(context, lookup.run, jobs.category, wanted)
    run, cases = next(((run, cases) for run, cases in chosen if cases), chosen[0])
    if len(others := [case for _, found in chosen for case in found]) > 1:
        terminal.say(f"Taking the first of {len(others)} tests; --test chooses another.")
    code = open_shell(context.for_run(run), run, cases[0] if cases else None)
    return Result(code, {"exit_code": code})
