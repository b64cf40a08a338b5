"""The `run` command: run a script or a command of the user's own on one PyTorch."""

from dataclasses import replace

from torchrepro.cli.jobs import run_tests
from torchrepro.cli.results import Result, exit_code
from torchrepro.cli.summary import show_commands, show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.options.runs import BisectOptions, ScriptOptions
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions
from torchrepro.probe.checks import check_of
from torchrepro.repro.script import run_check
from torchrepro.results.check_output import advice_for
from torchrepro.results.logscan import Log
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of

_FOR_BISECT = ("project", "upstream", "engine", "config_dir", "python", "pip", "gpus", "env", "timeout", "memory", "on")


def run(context: Context, terminal: Terminal, given: ScriptOptions, options: BisectOptions) -> Result:
    if context.options.project and not (given.script_file or options.command):
        if unused := options.given():
            raise UsageError(f"{unused[0]} applies to a script or --command.", "Add one, or leave it out.")
        return run_tests(context, terminal, None, BuildOptions(), PlanOptions(), RunOptions(), ExitOptions())
    if bool(given.script_file) == bool(options.command):
        raise UsageError("`run` takes a script or --command, and not both.", "For example: run repro.py --torch 2.13.0")
    options = replace(options, script=given.script_file)
    check = check_of(context, options)
    assert check
    done = run_check(context, check, options)
    record = done.record
    show_run(terminal, done)
    if record.conclusion in (Conclusion.FAILURE, Conclusion.SKIPPED) and record.steps[-1].started:
        with done.log(len(record.steps) - 1).open("rb") as log:
            advice = advice_for(Log(log).tail(2**14))
        if advice:
            terminal.tell(advice, "yellow")
        elif record.failures and record.image.torch and not context.options.platform:
            words = ("--bad", record.image.torch.name, *options.words(), *context.options.words(*_FOR_BISECT))
            show_commands(terminal, "To find where it broke:", line_of("bisect", *words))
    return Result(exit_code(done, ExitOptions(), dry_run=False), done.document(), (done,))
