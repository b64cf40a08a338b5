"""torchrepro's commands, for invoke: scripts/invoke COMMAND OPTIONS"""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
import bootstrap

bootstrap.enter("invoke")
# invoke turns bytecode caching off, which would have every call compile torchrepro again.
sys.dont_write_bytecode = False

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from torchrepro.cli.main import main
from torchrepro.cli.table import COMMANDS, OPTIONS

# invoke's parser has no optional positionals, and exits 1 on a usage error or Ctrl-C. So ours takes the whole line.
line = [word for word in sys.argv[1:] if not word.startswith("--search-root=")]  # scripts/invoke adds that.
if line == ["--help-all"] or (line and line[0] in (*COMMANDS, "--completion")):
    raise SystemExit(main(line))
if len(line) > 1 and line[-2] in ("-h", "--help", "--help-all") and line[-1] in COMMANDS:  # invoke's way to ask.
    raise SystemExit(main([line[-1], line[-2]]))


class Command(Task[Callable[..., None]]):
    """A torchrepro command as a task. Your own tasks can call it with its words: `build(c, "--sha", sha)`."""

    def __init__(self, name: str) -> None:
        command = COMMANDS[name]
        self.options = {option: OPTIONS[option] for option in command.options}
        positionals = [option for option in self.options.values() if option.positional]
        usage = " ".join([f"invoke {name}", *(f"[{option.metavar}]" for option in positionals), "[OPTIONS]"])

        def body(c: Context, *words: object, **parsed_by_invoke: object) -> None:
            if parsed_by_invoke:
                raise Exit(f"The command must come first, before any option or task: {usage}", code=2)
            argv = [name, *map(str, words)]
            if c.config.run.dry:
                print(shlex.join(["torchrepro", *argv]))
            elif code := main(argv):
                raise Exit(code=code)

        body.__doc__ = "\n\n".join([command.help, usage, *(f"{p.metavar}: {p.help}" for p in positionals)])
        super().__init__(body, name=name, positional=[])

    def get_arguments(self, ignore_unknown_help: object = None) -> list[Argument]:
        """Return every option, for invoke's own tab completion."""
        return [
            Argument(
                names=[name.replace("_", "-"), *option.short[1:]],
                kind=str if option.metavar else bool,
                help=option.help,
            )
            for name, option in self.options.items()
            if not option.positional
        ]


run = Command("run")
build = Command("build")
select = Command("select")
test = Command("test")
sanity = Command("sanity")
nightly = Command("nightly")
matrix = Command("matrix")
repro = Command("repro")
shell = Command("shell")
triage = Command("triage")
logs = Command("logs")
bisect = Command("bisect")
investigate = Command("investigate")
report = Command("report")
announce = Command("announce")
finish = Command("finish")
receive = Command("receive")
runs = Command("runs")
history = Command("history")
doctor = Command("doctor")
gc = Command("gc")
sample = Command("sample")
demo = Command("demo")

# Add your own tasks here, with invoke's @task. docs/extending.md has an example.
