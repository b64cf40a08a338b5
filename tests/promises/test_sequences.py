"""Random sequences of ordinary commands, checked against a small model of what is true.

The commands are real, on the host engine. TORCHREPRO_SEQUENCES=100 plays that many sequences.
"""

import json
import os
import random
import shutil
import signal
import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
import yaml

from lab import Machine, Upstream, case_file
from torchrepro.cli.invocation import Invocation
from torchrepro.cli.main import guarded
from torchrepro.cli.parser import parse_command
from torchrepro.model.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sequences")]

STEPS = 14
SECRET = "LICENCE"
FILES = {"cpu": ["test_steady", "test_fragile"], "inductor": ["inductor/test_steady"]}
STEADY = case_file(
    f"def test_steady(self):\n    with open(os.environ['WITNESS'], 'a') as f: f.write(os.getenv('{SECRET}', ''))"
)


@dataclass(frozen=True)
class Commit:
    sha: str
    upstream: Path
    is_red: bool  # In cpu's test_fragile.
    ancestors: tuple


@dataclass(eq=False)
class Call:
    """What one call, or the shards of one job, asked for, and what it left."""

    commit: Commit
    due: list
    is_whole: bool = True  # Every due job ran to its end, and its record is still there.
    is_plain: bool = True  # Neither filtered nor a replay.
    is_filtered: bool = False
    is_foreign: bool = False
    is_damaged: bool = False
    folders: list = field(default_factory=list)

    @property
    def is_green(self):
        return self.is_whole and self.is_plain and not (self.commit.is_red and "cpu" in self.due)


class Host:
    """Each command runs in a fork of this process, which spares it Python's start-up."""

    def __init__(self, folder, sample):
        public = Upstream(Path(shutil.copytree(sample.path, folder / "public")))
        public.git("reset", "--quiet", "--hard", sample.nights[-2])
        passing, failing = (case_file(f"def test_fragile(self): assert {is_sound}") for is_sound in (True, False))
        files = {"test/test_steady.py": STEADY, "test/inductor/test_steady.py": STEADY}
        first = Commit(public.commit(files | {"test/test_fragile.py": passing}), public.path, False, ())
        second = Commit(public.commit({"test/test_fragile.py": failing}), public.path, True, (first.sha,))
        private = Upstream(Path(shutil.copytree(public.path, folder / "private")))
        fix = Commit(private.commit({"test/test_fragile.py": passing}), private.path, False, (first.sha, second.sha))
        self.commits = [first, second, fix, Commit(public.commit(), public.path, True, (first.sha, second.sha))]
        self.witness = folder / "witness"
        self.machine = Machine(folder / "machine", env={SECRET: "for our own steps only"})
        self.machine.program("podman", "exit 125")  # gc must not reach the real store.
        self.machine.configure(
            engine="host", secrets={"tests": [SECRET]}, env={"WITNESS": str(self.witness)}, suite="small"
        )
        categories = {name: {"critical": files, "match": files} for name, files in FILES.items()}
        (self.machine.config / "suites").mkdir()
        (self.machine.config / "suites/small.yml").write_text(yaml.safe_dump({"categories": categories}))
        for commit in self.commits:
            assert self.call(["build", *self.on(commit)])[0] == 0

    @property
    def runs(self):
        return self.machine.home / "runs"

    def on(self, commit):
        return ["--sha", commit.sha, "--upstream", commit.upstream]

    def call(self, *commands, killed_at_save=None):
        """Several commands are one call, as under nox. `killed_at_save` counts records, then saves of the last."""
        output, errors = self.machine.path / "stdout", self.machine.path / "stderr"
        self.witness.write_text("")
        if (child := os.fork()) == 0:
            try:
                os._exit(self._as_child(commands, output, errors, killed_at_save))
            finally:
                os._exit(99)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print("$", *(" ".join(map(str, command)) for command in commands), f"-> {code}", sep="  ")
        assert code != 99
        assert "This is a bug in torchrepro" not in errors.read_text(), errors.read_text()
        return code, json.loads(output.read_text() or "{}")

    def _as_child(self, commands, output, errors, killed_at_save):
        os.environ.clear()
        os.environ.update(
            self.machine.env, TORCHREPRO_PLATFORM="sample", TORCHREPRO_CONFIG_DIR=str(self.machine.config)
        )
        sys.stdout, sys.stderr = output.open("w"), errors.open("w")
        save, saves = Run.save, Counter()

        def save_or_die(run):
            saves[run.path] += 1
            if (len(saves), saves[run.path]) == killed_at_save:
                os.kill(os.getpid(), signal.SIGKILL)
            save(run)

        def run_all():
            parsed = [parse_command([*map(str, command), "--json"], self.machine.path) for command in commands]
            with Invocation(parsed[0][1], self.machine.path) as invocation:
                for name, arguments in parsed:
                    invocation.expect(name, arguments)
                for name, arguments in parsed:
                    invocation.run(name, arguments)
                return invocation.finish()

        Run.save = save_or_die
        return guarded(run_all, True)


class Play:
    def __init__(self, host, seed):
        self.host, self.random, self.calls = host, random.Random(seed), []
        self.copies = count()
        for folder in ("runs", "pending", "live", "elsewhere"):
            shutil.rmtree(host.machine.home / folder, ignore_errors=True)

    def _folders(self):
        return {*self.host.runs.glob("[0-9]*")}

    def _do(self, call, *commands, **options):
        """Adds the call to the model, with the folders that it made."""
        before = self._folders()
        code, document = self.host.call(*commands, **options)
        call.folders += sorted(self._folders() - before)
        if call not in self.calls:
            self.calls.append(call)
        if call.is_foreign:
            assert self.host.witness.read_text() == "", "A stranger's steps got a secret."
        for record in document.get("runs", [document]):
            if record.get("conclusion") == "success" and record["category"] == "cpu" and not record["shard"]:
                assert record["filtered"] or not call.commit.is_red
                assert record["filtered"] == call.is_filtered
        return code, document

    def _commit(self):
        return self.random.choice(self.host.commits)

    def _test(self, commit, category, *options):
        return ["test", "--category", category, *self.host.on(commit), *options]

    def nightly(self):
        # The note of the call is its first record. A kill at another's first save falls between two jobs.
        moment = (self.random.randint(2, 4), self.random.choice([1, 1, 2, 3]))
        commit, kill = self._commit(), self.random.choice([None, moment, moment])
        call = Call(commit, list(FILES))
        code, _ = self._do(call, ["nightly", *self.host.on(commit)], killed_at_save=kill)
        call.is_whole = code >= 0
        assert code in (-signal.SIGKILL, int(commit.is_red))

    def test(self):
        commit, due = self._commit(), self.random.sample(list(FILES), self.random.randint(1, 2))
        self._do(Call(commit, due), *(self._test(commit, category) for category in due))
        assert self.host.witness.read_text(), "Our own steps lack their secret."

    def filtered_test(self):
        commit, how = self._commit(), self.random.choice([("-k", "steady"), ("-i", "test_steady")])
        self._do(Call(commit, ["cpu"], is_plain=False, is_filtered=True), self._test(commit, "cpu", *how))

    def shards(self):
        commit = self._commit()
        call = Call(commit, ["cpu"])
        code, chosen = self.host.call(["select", "--category=cpu", "--shards=2", *self.host.on(commit)])
        assert code == 0
        shards = self.random.sample(["1/2", "2/2"], self.random.randint(1, 2))
        for shard in shards:
            self._do(call, self._test(commit, "cpu", "--shard", shard, "--plan", chosen["plans"]["cpu"]["id"]))
        call.is_whole = len(shards) == 2

    def filtered_plan(self):
        """Only nox can give select a filter, which it takes for the test session beside it."""
        commit = self._commit()
        options = ("--platform=sample", "--config-dir", self.host.machine.config, *self.host.on(commit), "--json")
        before = self._folders()
        nox = (sys.executable, "-m", "nox", "-f", Path(__file__).parents[2] / "noxfile.py")
        self.host.machine.call(*nox, "-s", "determine-tests", "tests-cpu", "--", *options, "-k", "steady")
        self.calls.append(Call(commit, ["cpu"], is_plain=False, is_filtered=True))
        self.calls[-1].folders += sorted(self._folders() - before)
        # The plan is of every category, and a shard that names none must not take it.
        _, record = self.host.call(self._test(commit, "cpu", "--shard=1/1"))
        assert (record["conclusion"], record["filtered"]) == ("failure" if commit.is_red else "success", False)
        self.calls.append(Call(commit, ["cpu"], folders=[Path(record["path"])]))
        if record["group"] != record["call"]:  # It joined the group of an earlier plan, as one more attempt.
            self.calls[-1].is_damaged = True

    def replay(self):
        originals = [call for call in self.calls if call.is_whole and not call.is_damaged and len(call.folders) == 1]
        if not originals:
            return
        original, is_copied = self.random.choice(originals), self.random.random() < 0.5
        name = original.folders[0].name
        if is_copied:
            name = shutil.copytree(original.folders[0], self.host.machine.home / "elsewhere" / str(next(self.copies)))
        call = Call(original.commit, original.due, is_plain=False, is_filtered=original.is_filtered)
        call.is_foreign = is_copied or original.is_foreign
        replay = ["test", "--category", original.due[0], "--replay", name, "--engine=host"]
        code, _ = self._do(call, [*replay, "--upstream", original.commit.upstream])
        assert code in (0, 1)
        assert self.host.call(["repro", "last", "--full"])[0] == code
        assert bool(self.host.witness.read_text()) != call.is_foreign, "The secret went where it should not."

    def damage(self):
        if calls := [call for call in self.calls if call.folders]:
            call = self.random.choice(calls[-2:])
            file = self.random.choice(call.folders) / self.random.choice(["run.json", "results.jsonl"])
            if file.exists() and (content := file.read_bytes()):
                file.write_bytes(content[: self.random.randrange(len(content) // 2 + 1)])
                call.is_damaged = True
                call.is_whole &= file.name != "run.json" or b'"category": "build"' in content

    def gc(self):
        """Of the oldest runs, which may be a part of a call's."""
        folders = sorted(self._folders())
        for folder in folders[: self.random.randint(0, len(folders))]:
            file = folder / "run.json"
            try:
                record = json.loads(file.read_bytes())
            except (OSError, ValueError):
                shutil.rmtree(folder)
                continue
            file.write_text(json.dumps(record | dict.fromkeys(("started", "finished"), "2020-01-01T00:00:00Z")))
        assert self.host.call(["gc"])[0] == 0
        for call in self.calls:
            left = [folder for folder in call.folders if folder.exists()]
            tested = [folder for folder in left if b'"kind": "tests"' in (folder / "run.json").read_bytes()]
            if left != call.folders:
                call.is_damaged = True
                call.is_whole &= len(tested) >= len(call.due)
            call.folders = left
        self.calls = [call for call in self.calls if call.folders or not call.is_whole]

    def check_report(self):
        code, report = self.host.call(["report", "--fail-on-error"])
        last = next((call for call in reversed(self.calls) if call.folders), None)
        says_green = code == 0 and report["conclusion"] == "success" and "doubts" not in report
        if says_green:
            assert last.is_green, last
        elif last and self.calls[-1] is last and not last.is_damaged:
            assert not last.is_green, report
        return code

    def check_triage(self):
        code, found = self.host.call(["triage"])
        if self.calls and self.calls[-1].is_whole and not self.calls[-1].is_damaged:
            assert code == 0, found  # Whatever became of the runs before it.
        for job in found.get("jobs", ()):
            if job["against"]:
                commit = next(commit for commit in self.host.commits if commit.sha == job["sha"])
                assert job["against_sha"] in commit.ancestors
                baseline = json.loads((self.host.runs / job["against"] / "run.json").read_bytes())
                assert not baseline["replay_of"]


ACTIONS = [
    Play.nightly,
    Play.test,
    Play.filtered_test,
    Play.shards,
    Play.filtered_plan,
    Play.replay,
    Play.damage,
    Play.gc,
]
WEIGHTS = [4, 4, 2, 2, 1, 4, 2, 1]


@pytest.fixture(scope="module")
def sequences_host(sample, tmp_path_factory):
    return Host(tmp_path_factory.mktemp("sequences"), sample)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHREPRO_SEQUENCES", "3"))))
def test_green_is_true_baselines_are_ancestors_and_strangers_get_no_secret(sequences_host, seed):
    play = Play(sequences_host, seed)
    for action in play.random.choices(ACTIONS, WEIGHTS, k=STEPS):
        action(play)
        play.check_report()
        play.check_triage()
