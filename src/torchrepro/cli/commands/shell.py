"""The `shell` command: open a shell where a test failed, or in a commit's image."""

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.images.under_test import with_setting
from torchrepro.options.runs import CaseOptions, FileOptions, LookupOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.probe.user_files import UserFiles
from torchrepro.repro.cases import tests_of_run
from torchrepro.repro.shell import open_shell, open_shell_of_commit
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def run(
    context: Context, terminal: Terminal, lookup: LookupOptions, jobs: JobOptions, wanted: CaseOptions, own: FileOptions
) -> Result:
    files = UserFiles.read(context.workspace.cwd, None, own.file) if own.file else None
    if context.options.sha or (context.options.torch and not (lookup.run or wanted.test)):
        if lookup.run or wanted.test:
            raise UsageError("--sha needs no run, so RUN and --test do not go with it.", "Leave out --sha, or those.")
        code = open_shell_of_commit(with_setting(context, for_tests=bool(jobs.category)), jobs.category, files)
        return Result(code, {"exit_code": code})
    chosen = tests_of_run(context, lookup.run, jobs.category, wanted)
    run, cases = next(((run, cases) for run, cases in chosen if cases), chosen[0])
    total = sum(len(found) for _, found in chosen)
    if total > 1:
        terminal.say(f"Using the first of {total} tests; --test chooses another.")
    code = open_shell(with_setting(context.for_run(run), run), run, cases[0] if cases else None, files)
    return Result(code, {"exit_code": code})
