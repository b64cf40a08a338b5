"""Start the `torchrepro` script. This is the one place where errors become exit codes."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from torchrepro.cli.parser import parse_command
from torchrepro.util.errors import Cancelled, InfraError, TorchreproError, UsageError
from torchrepro.util.signals import cancellable
from torchrepro.util.text import printable


def caught(action: Callable[[], int]) -> int | Cancelled | TorchreproError:
    """Run the action, and return its exit code or the error that ended it."""
    try:
        with cancellable():
            return action()
    except (Cancelled, TorchreproError) as expected:
        return expected
    except OSError as fault:
        cause = f"{fault.filename or 'A file'}: {fault.strerror or fault}."
        return InfraError(cause, "Check permissions and free space.")
    except Exception as bug:
        # Python's own exit code for this is 1, which would blame PyTorch.
        sys.excepthook(type(bug), bug, bug.__traceback__)
        return InfraError("This is a bug in torchrepro.", "Please report it, with the lines above.")


def guarded(action: Callable[[], int], wants_json: bool) -> int:
    """Run the action, print any error that ends it, and return the exit code."""
    error = caught(action)
    if isinstance(error, int):
        return error
    with suppress(OSError):
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
        if wants_json:
            conclusion = "cancelled" if isinstance(error, Cancelled) else "error"
            print(
                json.dumps({"conclusion": conclusion, "reason": str(error), "exit_code": error.exit_code}), flush=True
            )
    return error.exit_code


def main(argv: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""

    def run() -> int:
        if "_ARGCOMPLETE" in os.environ or argv[:1] == ["--completion"]:
            from torchrepro.cli.completion import complete

            complete(Path.cwd())
        try:
            name, arguments = parse_command(argv, Path.cwd())
        except UsageError:
            from torchrepro.store.pending import note_wrong_command_line

            note_wrong_command_line(Path.cwd(), argv[:1], argv)
            raise
        from torchrepro.cli.invocation import Invocation

        with Invocation(arguments, Path.cwd()) as invocation:
            invocation.run(name, arguments)
            return invocation.finish()

    return guarded(run, "--json" in argv)


def script() -> None:
    sys.exit(main(sys.argv[1:]))
