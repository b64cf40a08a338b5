"""Random sequences of ordinary commands, checked against a small model of what is true.

The commands are real, on the host engine. TORCHREPRO_SEQUENCES=100 plays that many sequences.
"""

import json
import os
import random
import re
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest

from forked_host import FILES, MARK, NAMES, Commit, Host

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sequences")]

STEPS = 16
LONG_AGO = "2020-01-01T00:00:00Z"

SPELLINGS = [
    "{}&<b>",
    "a'{}\"b",
    "{}\\n/+=",
    "é {} ü",
    "me:{}@host:9",
    "https://host/f?sig={}",
    "first line\n{} second",
]
FOREIGN_FOLDERS = [
    ".",
    "cache",
    "cache/builds",
    "cache/mirrors",
    "runs",
    "reports",
    "answers",
    "bisect",
    "pending",
    "live",
]
FOREIGN_NAMES = [
    "review.pdf",
    "notes.json",
    "metrics.jsonl",
    "train.lock",
    ".hidden",
    "huggingface/hub/model.bin",
    "2026-05-01-resnet/run.json",
    "20260501-120000-resnet/logs/train.log",
]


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
    is_sanity: bool = False  # That tier leaves test_fragile out.
    has_secrets: bool = False
    beside: "Call | None" = None  # An earlier job of the same workflow run.
    folders: list = field(default_factory=list)

    @property
    def is_red(self):
        return self.commit.is_red and "cpu" in self.due and not (self.is_sanity or self.is_filtered)

    @property
    def is_green(self):
        return self.is_whole and self.is_plain and not self.is_red and not (self.beside and self.beside.is_red)


class Play:
    def __init__(self, host, seed):
        self.host, self.random, self.calls = host, random.Random(seed), []
        self.numbers, self.foreign = count(), set()
        for folder in ("runs", "pending", "live", "elsewhere"):
            shutil.rmtree(host.machine.home / folder, ignore_errors=True)

    def _folders(self):
        return {path for path in self.host.runs.glob("*") if re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{8}", path.name)}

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
                assert not call.is_red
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

    def smaller_test(self):
        commit = self._commit()
        self._do(Call(commit, ["cpu"], is_sanity=True), self._test(commit, "cpu", "--tier=sanity"))

    def workflow_run(self):
        """Its second job is a smaller one, or one of another commit."""
        env = {"GITHUB_RUN_ID": str(self.random.getrandbits(40))}
        first = Call(self._commit(), ["cpu"])
        self._do(first, self._test(first.commit, "cpu"), env=env)
        other = self.random.choice([commit for commit in self.host.commits if commit != first.commit])
        second = self.random.choice([Call(other, ["cpu"]), Call(first.commit, ["cpu"], is_sanity=True)])
        second.beside = first
        self._do(second, self._test(second.commit, "cpu", *["--tier=sanity"] * second.is_sanity), env=env)

    def false_start(self):
        commit = self._commit()
        command = self.random.choice([["nightly"], ["test", "--category=cpu"]])
        fault = self.random.choice(["--no-such-option", "--platform=smaple", "--sha=0123456789ab", "--timeout=soon"])
        call = Call(commit, ["cpu"], is_whole=False)
        assert self._do(call, [*command, *self.host.on(commit), fault])[0] == 2
        assert self.host.call(["report"])[0] == 3

    def secret_test(self):
        """It is killed half the time, once a test has put the secrets into its XML."""
        commit, is_killed = self._commit(), self.random.random() < 0.5
        secrets = {name: self.random.choice(SPELLINGS).format(MARK) for name in self.random.sample(NAMES, 3)}
        given = [
            f"--env={name}={value}" if self.random.random() < 0.5 else f"--env={name}"
            for name, value in secrets.items()
        ]
        env = {name: value for name, value in secrets.items() if f"--env={name}" in given}
        call = Call(commit, ["cpu"], is_whole=not is_killed, is_plain=False, has_secrets=True)
        code, _ = self._do(call, self._test(commit, "cpu", *given), env=env, is_killed_by_a_test=is_killed)
        assert code == (-signal.SIGKILL if is_killed else int(commit.is_red))
        if is_killed:
            self.check_secrets()
            assert self.host.call(["finish"])[0] == 0
        assert self.host.call(["history", "--output=site"])[0] == 0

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
        originals = [call for call in originals if not call.has_secrets]
        if not originals:
            return
        original, is_copied = self.random.choice(originals), self.random.random() < 0.5
        name = original.folders[0].name
        if is_copied:
            name = shutil.copytree(original.folders[0], self.host.machine.home / "elsewhere" / str(next(self.numbers)))
        call = Call(original.commit, original.due, is_plain=False, is_filtered=original.is_filtered)
        call.is_sanity = original.is_sanity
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

    def _scatter(self):
        home = self.host.machine.home
        places = [home / name for name in FOREIGN_FOLDERS]
        places += [run / name for run in sorted(self._folders())[:2] for name in (".", "logs", "report")]
        for place in self.random.sample(places, 8):
            path = place / self.random.choice(FOREIGN_NAMES)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text('{"loss": 0.1}')
            for made in (path, *(folder for folder in path.parents if place in folder.parents)):
                os.utime(made, (0, 0))
            self.foreign.add(path)

    def gc(self):
        """Of the oldest runs, which may be a part of a call's. Their results go only when that is asked for."""
        folders = sorted(self._folders())
        for folder in folders[: self.random.randint(0, len(folders))]:
            with suppress(OSError, ValueError):
                record = json.loads((folder / "run.json").read_bytes())
                (folder / "run.json").write_text(json.dumps(record | dict.fromkeys(("started", "finished"), LONG_AGO)))
        self._scatter()
        results = {
            path for folder in folders for path in (folder / "run.json", folder / "results.jsonl") if path.exists()
        }
        with_results = self.random.random() < 0.5
        assert self.host.call(["gc", *["--results"] * with_results])[0] == 0
        assert [path for path in self.foreign if not path.exists()] == []
        assert with_results or all(path.exists() for path in results)
        for call in self.calls:
            left = [folder for folder in call.folders if (folder / "run.json").exists()]
            tested = [folder for folder in left if b'"kind": "tests"' in (folder / "run.json").read_bytes()]
            if left != call.folders:
                call.is_damaged = True
                call.is_whole &= len(tested) >= len(call.due)
            call.folders = left
        self.calls = [call for call in self.calls if call.folders or not call.is_whole]

    def _says_green(self, *run):
        code, report = self.host.call(["report", *run])
        return code == 0 and report["conclusion"] == "success" and "doubts" not in report

    def check_last(self):
        last = next((call for call in reversed(self.calls) if call.folders or not call.is_damaged), None)
        if self._says_green():
            assert last.is_green or (last.beside and last.beside.is_damaged), last
        elif last and self.calls[-1] is last and not (last.is_damaged or (last.beside and last.beside.is_damaged)):
            assert not last.is_green, last

    def check_commit(self):
        """Whatever came after a red run of a commit, the commit is not green."""
        red = [call for call in self.calls if call.is_red and call.is_whole and call.is_plain and not call.is_damaged]
        for sha in {call.commit.sha for call in red}:
            assert not self._says_green(sha), sha

    def check_secrets(self):
        """Only `live`, which a process keeps to itself, is never published."""
        home = self.host.machine.home
        folders = [path for path in home.iterdir() if path.name not in ("live", "cache")]
        files = [
            file for folder in (*folders, self.host.machine.path / "site") for file in (folder, *folder.rglob("*"))
        ]
        files.append(self.host.summary)
        assert [file for file in files if file.is_file() and MARK.encode() in file.read_bytes()] == []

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


WEIGHTS = {
    Play.nightly: 4,
    Play.test: 3,
    Play.filtered_test: 2,
    Play.smaller_test: 2,
    Play.workflow_run: 2,
    Play.false_start: 2,
    Play.secret_test: 3,
    Play.shards: 2,
    Play.filtered_plan: 1,
    Play.replay: 3,
    Play.damage: 2,
    Play.gc: 3,
}


@pytest.fixture(scope="module")
def sequences_host(sample, tmp_path_factory):
    return Host(tmp_path_factory.mktemp("sequences"), sample)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHREPRO_SEQUENCES", "3"))))
def test_nothing_is_falsely_green_leaked_or_lost(sequences_host, seed):
    play = Play(sequences_host, seed)
    for action in play.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        action(play)
        play.check_last()
        play.check_commit()
        play.check_triage()
        play.check_secrets()
