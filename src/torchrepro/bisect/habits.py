"""Learn from a test's runs whether it may run beside its twin, or in a fork of another test's import.

Containers share the cores, the memory and often the network, so a run can end otherwise than it would have alone. One
that ends unexpectedly beside another is made again alone. If it then ends otherwise, the test keeps to one lane.
"""

import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from torchrepro.probe.trials import HANGS_AT_EXIT, KILLED, Target, Trial
from torchrepro.search.posterior import Tally

_SHORTAGE = re.compile(
    r"time[d -]*out|out ?of ?memory|MemoryError|allocate memory|already in use|EADDRINUSE", re.IGNORECASE
)
_ALL_SERIAL = "PYTORCH_TEST_RUN_EVERYTHING_IN_SERIAL"


def is_shortage(signature: str) -> bool:
    """Tell whether a failure is for lack of time, memory or a port, which a twin could have taken."""
    return signature in (KILLED, HANGS_AT_EXIT) or bool(_SHORTAGE.search(signature))


def must_run_alone(target: Target) -> bool:
    """Tell whether a test is known to need the whole host, before any run.

    Distributed tests start several processes, and use ports. run_test.py's other serial files are listed for a GPU's
    memory or for files of the checkout, and lanes share neither.
    """
    step = target.step
    is_distributed = "distributed" in step.test or "distributed" in step.env.get("TEST_CONFIG", "")
    return is_distributed or step.env.get(_ALL_SERIAL) == "1" or is_shortage(target.expected or "")


@dataclass
class Habits:
    """What one command has learnt of how to run one test. An image goes by its key."""

    keeps_to_one_lane: bool
    may_ride: bool = True
    takes_riders: bool = True
    forks_well: bool = False  # Forks are known to end as its own processes do.
    in_forks: list[tuple[bool, str]] = field(
        default_factory=list
    )  # Until then: whether on the bad end, and the result.
    held: list[tuple[str, Trial, bool]] = field(default_factory=list)  # And the trials, with whether beside another.
    # For each row of images: how often it has been run for a proof, and the runs that the test's proof has yet to see.
    proof_runs: Counter[tuple[str, ...]] = field(default_factory=Counter)
    unseen: dict[tuple[str, ...], deque[list[Trial]]] = field(default_factory=lambda: defaultdict(deque))
    _has_passed_beside: bool = False
    _states_alone: set[tuple[str, str]] = field(default_factory=set)
    _alone: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def stop_forking(self) -> None:
        self.may_ride = self.takes_riders = False
        self.held.clear()

    def note_alone(self, key: str, trial: Trial, tally: Tally) -> None:
        self._states_alone.add(trial.state)
        self._alone[key] += tally
        self.keeps_to_one_lane |= is_shortage(trial.signature)

    def note_beside(self, tally: Tally) -> None:
        self._has_passed_beside |= bool(tally.good)

    def is_unexpected(self, key: str, trial: Trial, tally: Tally) -> bool:
        """Tell whether a run beside another ended in a way that its twin may have caused."""
        if is_shortage(trial.signature):
            return True
        if tally.bad:  # For all that is known, it always fails beside another.
            return not (self._has_passed_beside or self._alone[key].bad)
        return not (tally.good or trial.state in self._states_alone)

    def contradicts(self, tally: Tally, before: Tally) -> bool:
        """Tell whether a run goes against the earlier ones on its image, of a test that is steady when it is alone."""
        return (before + tally).is_mixed and not any(alone.is_mixed for alone in self._alone.values())
