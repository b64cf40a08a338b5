"""Run a command as a user at a terminal does."""

import os
import pty
import re
import subprocess
from contextlib import suppress

from torchrepro.util.text import printable


def sent_to_a_terminal(machine, argv, columns=80, code=0, watch=None):
    """`watch` is given all that was shown so far, whenever there is more."""
    ours, theirs = pty.openpty()
    env = machine.env | {"TERM": "xterm-256color", "COLUMNS": str(columns)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(list(map(str, argv)), env=env, cwd=machine.path, **streams) as job:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # That is how a terminal ends.
            while chunk := os.read(ours, 2**16):
                output += chunk
                if watch:
                    watch(printable(output.decode(errors="replace")))
    os.close(ours)
    assert job.returncode == code, output
    return output.decode()


def on_a_terminal(machine, argv, **options):
    """All that was ever shown."""
    return printable(sent_to_a_terminal(machine, argv, **options))


def left_on_the_screen(sent):
    """The lines that were not erased again."""
    lines, row = [""], 0
    for part in re.split(r"(\n|\x1b\[1A|\x1b\[2K)", sent):
        row += {"\n": 1, "\x1b[1A": -1}.get(part, 0)
        lines += [""] * (row + 1 - len(lines))
        lines[row] = "" if part == "\x1b[2K" else lines[row] + printable(part).strip("\n")
    return "\n".join(line.rstrip() for line in lines).strip("\n").splitlines()
