"""torchrepro's commands, for invoke: invoke COMMAND OPTIONS"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
import bootstrap

bootstrap.enter("invoke")
# invoke turns bytecode caching off, which would have every call compile torchrepro again.
sys.dont_write_bytecode = False

from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import Task

from torchrepro.cli.commands import COMMANDS
from torchrepro.cli.main import main

# invoke's parser has no optional positionals, and exits 1 on a usage error or Ctrl-C. So ours takes the whole line.
words = [word for word in sys.argv[1:] if not word.startswith("--search-root=")]  # scripts/invoke adds that.
if words and words[0] in COMMANDS:
    raise SystemExit(main(words))


def _list_in(collection: Collection, name: str, summary: str) -> None:
    """Add a task that is there for `invoke --list`, and refuses to run."""

    def refuse(context: Context) -> None:
        raise Exit(f"The command must come first, before any option: invoke {name} [OPTIONS]", code=2)

    refuse.__doc__ = summary
    collection.add_task(Task(refuse, name=name))


namespace = Collection()
for name, command in COMMANDS.items():
    _list_in(namespace, name, command.help)
