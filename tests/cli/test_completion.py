"""Tab, in a real bash and a real zsh."""

import os
import pty
import re
import select
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from lab import ROOT, lacking
from records import write_run

# Ctrl-T writes down the line as it stands, and clears it.
SHELLS = {
    "bash": (
        ["--norc", "--noprofile"],
        """bind -x '"\\C-t": echo "$READLINE_LINE" > "$NOTES"; READLINE_LINE=; echo NOTED$((1))'""",
    ),
    "zsh": (
        ["-f"],
        "autoload -U compinit; compinit -D -u; bindkey -e; "
        """note() { print -r -- "$BUFFER" > "$NOTES"; BUFFER=; echo NOTED$((1)) }; zle -N note; bindkey '^T' note""",
    ),
}


@contextmanager
def shell(name, machine):
    if not shutil.which(name):
        lacking(f"{name} is not installed")
    options, set_up = SHELLS[name]
    ours, theirs = pty.openpty()
    notes = machine.path / "notes"
    env = machine.env | {"TERM": "xterm", "NOTES": str(notes), "HISTFILE": os.devnull, "PS1": "READY>"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}

    def type_until(keys, *marks):
        os.write(ours, keys.encode())
        shown = ""
        while not re.search(".*".join(marks), shown, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 2**16).decode(errors="replace")
        assert "Traceback" not in shown

    def tab(line):
        type_until(f"{line}\t\x14", "NOTED1")
        return notes.read_text().strip()

    with subprocess.Popen(["setsid", "--ctty", name, *options], env=env, cwd=machine.path, **streams) as process:
        try:
            type_until("", "READY>")
            type_until(f'{set_up}; eval "$({ROOT}/scripts/invoke --completion)"; echo SET$((1))\n', "SET1", "READY>")
            yield tab
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes(name, machine):
    run = write_run(machine.home / "runs", {"a": "failed"}).record.id
    (machine.path / "my script.py").touch()
    (machine.config / "platforms/mine.yml").write_text("extends: [broken")
    ends = {
        "torchrepro bis": "bisect",
        "torchrepro test --allow-sk": "--allow-skip",
        "torchrepro test --sha 'not valid' --platform cuda-w": "cuda-wheel",
        "torchrepro test --config-dir config --platform mi": "mine",
        "torchrepro test --config-dir config --platform mine --category c": " c",
        "torchrepro test --suite rc": "rccl",
        "torchrepro nightly --categories cpu,ind": "cpu,inductor",
        "torchrepro test --engine h": "host",
        "torchrepro bisect --script my": "my\\ script.py",
        "torchrepro triage 2": run,
        "scripts/invoke repro --category sg": "sgpu",
        "scripts/nox -s tests-ind": "tests-inductor",
        f"{ROOT}/scripts/nox -s build-cpu tests-cpu -- --tier cr": "critical",
    }
    with shell(name, machine) as tab:
        completed = {line: tab(line) for line in ends}
    assert [completed[line] for line, end in ends.items() if not completed[line].endswith(end)] == []
