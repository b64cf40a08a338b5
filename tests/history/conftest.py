from dataclasses import dataclass

import msgspec
import pytest
from msgspec.structs import replace

from lab import Machine
from records import write_run
from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import JobAnswers, NightAnswer
from torchrepro.model.record import now
from torchrepro.upstream.mirror import CommitInfo

WORDS = {"p": "passed", "k": "flaky", "f": "failed", "s": "skipped", "-": "not-run"}


@dataclass
class Past:
    """Writes a machine's nights, and reads them with the command."""

    machine: Machine

    @staticmethod
    def sha(night):
        return f"{night + 1:02x}" * 20

    def run(self, night, statuses, change=None, **fields):
        """A job of a scheduled night. `change` gives each case more fields."""
        defaults = {"sha": self.sha(night), "scheduled": True, "group": f"actions-{night}"}
        run = write_run(self.machine.home / "runs", statuses, **defaults | fields)
        if change:
            cases = [replace(case, **change(case.id.rpartition("::")[2])) for case in run.results()]
            (run.path / "results.jsonl").unlink()
            run.add_results(cases)
        return run

    def write(self, **rows):
        """A row has a letter of WORDS for each night."""
        nights = zip(*rows.values(), strict=True)
        statuses = [{name: WORDS[s] for name, s in zip(rows, night, strict=True) if s != "-"} for night in nights]
        return [self.run(night, own) for night, own in enumerate(statuses)]

    @staticmethod
    def answers(run, verdicts, since=None, subject="Break it", link="http://127.0.0.1:9/pull/7"):
        """`verdicts` maps a case, with its variant after a space, to a verdict and a commit."""
        answers = []
        for key, (verdict, commit) in verdicts.items():
            name, _, variant = key.partition(" ")
            details = [CommitInfo(commit, "A", subject, link)]
            test = name if "::" in name else f"test/test_x.py::T::{name}"
            finding = Finding(test=test, variant=variant, verdict=verdict, bad=run.record.sha, details=details)
            answers.append(NightAnswer(finding=finding, since=(since or run).record.id, checked_in=run.record.id))
        return JobAnswers(run=run.record.id, updated=now(), answers=answers)

    def answer(self, run, *arguments, **options):
        (self.machine.home / "answers").mkdir(exist_ok=True)
        content = msgspec.json.encode(self.answers(run, *arguments, **options))
        (self.machine.home / f"answers/{run.record.id}.json").write_bytes(content)

    def read(self, *arguments):
        """The tests, by the end of their id and their variant. Each gains its `row` of letters."""
        self.done = self.machine.run("history", "--json", *arguments)
        self.found, letters = self.done.json, {word: letter for letter, word in WORDS.items()}
        return {
            f"{test['id'].rpartition('::')[2]} {test['variant']}".strip(): test
            | {"row": "".join(letters[status] for status in test["statuses"])}
            for test in self.found["tests"]
        }

    def rows(self, *arguments):
        return {name: test["row"] for name, test in self.read(*arguments).items()}

    @property
    def indexed(self):
        """How many jobs the last command read from their records."""
        return self.done.stderr.count("Indexing ")


@pytest.fixture
def past(machine):
    return Past(machine)
