"""One test's side of the probes that it drives or rides with, and which of its trials count.

A fork is not quite a process, so a test has to show that forks tell the truth about it. A rider's trials are held back
until it has failed in a fork on the bad end, and passed in one elsewhere. One that does not gets processes of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torchrepro.bisect.habits import Habits
from torchrepro.bisect.judge import Judge
from torchrepro.probe.trials import Target, Trial

_MAX_UNCONVINCING = 6


@dataclass(eq=False)
class Runs:
    """The runs of one test between two ends. An image goes by its key."""

    judge: Judge
    habits: Habits
    target_at: Callable[[int], Target]  # The test under the name that it has at a commit.

    def made_on(self, key: str) -> int:
        return len(self.judge.trials(key)) + sum(held_key == key for held_key, _, _ in self.habits.held)

    def is_doubtful(self, key: str, trial: Trial, anew: bool) -> bool:
        """Tell whether a run beside another must not count."""
        tally = self.judge.tally_of(trial)
        contradicts = self.habits.contradicts(tally, self.judge.seen(key))
        self.habits.keeps_to_one_lane |= contradicts and anew
        # A proof may not drop a run for being on the wrong side, which would load its bet.
        return self.habits.is_unexpected(key, trial, tally) or (contradicts and not anew)

    def keep(self, key: str, trial: Trial, is_beside: bool) -> None:
        self.judge.store(key, [trial])
        if not is_beside:
            self.habits.note_alone(key, trial, self.judge.tally_of(trial))

    def rode(self, key: str, trial: Trial, is_beside: bool, anew: bool) -> bool:
        """Take the trial of a ride. That of a proof is not stored: this returns whether the proof may have it later."""
        habits = self.habits
        if is_beside:
            habits.note_beside(self.judge.tally_of(trial))
        if not anew:
            habits.held.append((key, trial, is_beside))
        if not habits.forks_well:
            self._weigh_fork(key, trial)
        while habits.forks_well and habits.held:
            if self._is_believed(*(held := habits.held.pop(0)), anew=False):
                self.keep(*held)
        return anew and self._is_believed(key, trial, is_beside, anew)

    def _is_believed(self, key: str, trial: Trial, is_beside: bool, anew: bool) -> bool:
        return not (is_beside and (self.habits.keeps_to_one_lane or self.is_doubtful(key, trial, anew)))

    def _weigh_fork(self, key: str, trial: Trial) -> None:
        habits, is_bad_end = self.habits, key == self.judge.bad_key()
        habits.in_forks.append((is_bad_end, trial.result))
        is_wrong = is_bad_end and (trial.result != "failed" or self.judge.expected not in (None, trial.signature))
        if not is_wrong and {(True, "failed"), (False, "passed")} <= set(habits.in_forks):
            habits.forks_well = True
        elif is_wrong or len(habits.in_forks) >= _MAX_UNCONVINCING:
            habits.stop_forking()
