"""Store what each step changes in a running record, so that a run writes in proportion to its steps.

Once run.json is large, saving it for each step would write the square of that. So the changes are appended to
changes.jsonl, a line at a time, and `Run.open` applies them. The file goes when the run ends, or is cleared up after.

A line says where its items go, so applying it to a run.json that has them already does no harm.
"""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchrepro.model.plan import InputName
from torchrepro.model.record import Case, Counts, Record, StepRecord

CHANGES_FILE = "changes.jsonl"


class Change(Struct, frozen=True):
    """One line of the file. Steps and cases go by their place in the record's lists."""

    counts: Counts
    steps: dict[int, StepRecord]
    failures: dict[int, Case]
    flaky: dict[int, Case]
    inputs: dict[InputName, str]

    def apply(self, record: Record) -> None:
        """Bring the record up to date. Raises ValueError if an earlier line is missing."""
        record.counts = self.counts
        record.inputs |= self.inputs
        _put(record.steps, self.steps)
        _put(record.failures, self.failures)
        _put(record.flaky, self.flaky)


def _put(items: list[Any], changed: dict[int, Any]) -> None:
    for place, item in sorted(changed.items()):
        if not 0 <= place <= len(items):
            raise ValueError(f"{CHANGES_FILE} lacks a line")
        items[place : place + 1] = [item]


def _added(items: list[Any], known: int) -> dict[int, Any]:
    return dict(enumerate(items[known:], known))


def other_fields(record: Record) -> object:
    """Copy the part of a record that no `Change` holds, to tell later whether it has changed."""
    return msgspec.to_builtins(replace(record, counts=Counts(), steps=[], failures=[], flaky=[], inputs={}))


class Stored:
    """What a record's files hold of the fields that a `Change` has."""

    def __init__(self, record: Record) -> None:
        self._record = replace(
            record,
            steps=list(record.steps),
            failures=list(record.failures),
            flaky=list(record.flaky),
            inputs=dict(record.inputs),
        )

    def change_to(self, record: Record, index: int) -> Change:
        """Find how the record differs. Usually that is only in the step at `index`, and in those that were added."""
        old = self._record
        steps = {index: record.steps[index]} | _added(record.steps, len(old.steps))
        expected = old.steps.copy()
        _put(expected, steps)
        if expected != record.steps:  # Lists compare their items by identity first, which is far quicker than a loop.
            pairs = enumerate(zip(record.steps, old.steps, strict=False))
            steps |= {place: step for place, (step, before) in pairs if step is not before}
        failures, flaky = _added(record.failures, len(old.failures)), _added(record.flaky, len(old.flaky))
        return Change(record.counts, steps, failures, flaky, dict(record.inputs.items() - old.inputs.items()))

    def note(self, change: Change) -> None:
        """Take note that a change has been written."""
        change.apply(self._record)
