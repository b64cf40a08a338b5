"""The host of the random sequences: four built commits whose tests print secrets, and commands run in forks."""

import json
import os
import shutil
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import yaml

from lab import Machine, Upstream, case_file
from torchrepro.cli.invocation import Invocation
from torchrepro.cli.main import guarded, main
from torchrepro.cli.parser import parse_command
from torchrepro.model.run import Run

SECRET = "LICENCE"
FILES = {"cpu": ["test_steady", "test_fragile"], "inductor": ["inductor/test_steady"]}

# No name says "secret", and each value holds MARK, which every escape leaves as it is.
MARK = "Qz7ore"
NAMES = ["GH_PAT", "db_pw", "WANDB", "SIGNED", "gateway"]
TOLD = f"[os.environ[name] for name in {[SECRET, 'FROM_CONFIG', *NAMES]} if name in os.environ]"
STEADY = case_file(
    f"""
def test_steady(self):
    with open(os.environ['WITNESS'], 'a') as f: f.write(os.getenv('{SECRET}', ''))
def test_talks(self):
    told = {TOLD}
    print(*told, told, json.dumps(told), *map(urllib.parse.quote, told))
    victim = pathlib.Path(os.environ['WITNESS']).with_name('victim')
    if victim.exists():  # At exit, the XML has been written.
        atexit.register(os.kill, int(victim.read_text()), signal.SIGKILL)
    self.skipTest(f'{{told}} {{" ".join(told)}}')
""",
    "atexit, json, os, pathlib, signal, urllib.parse",
)


@dataclass(frozen=True)
class Commit:
    sha: str
    upstream: Path
    is_red: bool  # In cpu's test_fragile.
    ancestors: tuple


class Host:
    """Each command runs in a fork of this process, which spares it Python's start-up."""

    def __init__(self, folder, sample):
        public = Upstream(Path(shutil.copytree(sample.path, folder / "public")))
        public.git("reset", "--quiet", "--hard", sample.nights[-2])
        passing, failing = (case_file(f"def test_fragile(self): assert {sound}, {TOLD}") for sound in (True, False))
        files = {"test/test_steady.py": STEADY, "test/inductor/test_steady.py": STEADY}
        first = Commit(public.commit(files | {"test/test_fragile.py": passing}), public.path, False, ())
        second = Commit(public.commit({"test/test_fragile.py": failing}), public.path, True, (first.sha,))
        private = Upstream(Path(shutil.copytree(public.path, folder / "private")))
        fix = Commit(private.commit({"test/test_fragile.py": passing}), private.path, False, (first.sha, second.sha))
        self.commits = [first, second, fix, Commit(public.commit(), public.path, True, (first.sha, second.sha))]
        self.witness, self.victim, self.summary = folder / "witness", folder / "victim", folder / "summary.md"
        env = {SECRET: f"for {MARK} & our own steps only", "GITHUB_STEP_SUMMARY": str(self.summary)}
        self.machine = Machine(folder / "machine", env=env)
        self.machine.program("podman", "exit 125")  # gc must not reach the real store.
        env = {"WITNESS": str(self.witness), "FROM_CONFIG": f"<{MARK}>"}
        self.machine.configure(engine="host", secrets={"tests": [SECRET]}, env=env, suite="small")
        categories = {name: {"sanity": files[:1], "critical": files, "match": files} for name, files in FILES.items()}
        (self.machine.config / "suites").mkdir()
        (self.machine.config / "suites/small.yml").write_text(yaml.safe_dump({"categories": categories}))
        for commit in self.commits:
            assert self.call(["build", *self.on(commit)])[0] == 0

    @property
    def runs(self):
        return self.machine.home / "runs"

    def on(self, commit):
        return ["--sha", commit.sha, "--upstream", commit.upstream]

    def call(self, *commands, env=(), killed_at_save=None, is_killed_by_a_test=False):
        """Several commands are one call, as under nox. `killed_at_save` counts records, then saves of the last."""
        output, errors = self.machine.path / "stdout", self.machine.path / "stderr"
        self.witness.write_text("")
        if (child := os.fork()) == 0:
            try:
                if is_killed_by_a_test:
                    self.victim.write_text(str(os.getpid()))
                os._exit(self._as_child(commands, dict(env), output, errors, killed_at_save))
            finally:
                os._exit(99)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self.victim.unlink(missing_ok=True)
        print("$", *(" ".join(map(str, command)) for command in commands), f"-> {code}", sep="  ")
        assert code != 99
        assert "This is a bug in torchrepro" not in errors.read_text(), errors.read_text()
        assert MARK not in output.read_text() + errors.read_text(), "A secret was printed."
        return code, json.loads(output.read_text() or "{}")

    def _as_child(self, commands, env, output, errors, killed_at_save):
        os.chdir(self.machine.path)
        os.environ.clear()
        os.environ.update(
            self.machine.env | env, TORCHREPRO_PLATFORM="sample", TORCHREPRO_CONFIG_DIR=str(self.machine.config)
        )
        sys.stdout, sys.stderr = output.open("w", buffering=1), errors.open("w", buffering=1)
        lines = [[*map(str, command), "--json"] for command in commands]
        save, saves = Run.save, Counter()

        def save_or_die(run):
            saves[run.path] += 1
            if (len(saves), saves[run.path]) == killed_at_save:
                os.kill(os.getpid(), signal.SIGKILL)
            save(run)

        def run_all():
            parsed = [parse_command(line, self.machine.path) for line in lines]
            with Invocation(parsed[0][1], self.machine.path) as invocation:
                for name, arguments in parsed:
                    invocation.expect(name, arguments)
                for name, arguments in parsed:
                    invocation.run(name, arguments)
                return invocation.finish()

        Run.save = save_or_die
        return main(lines[0]) if len(lines) == 1 else guarded(run_all, True)
