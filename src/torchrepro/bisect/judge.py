"""Store the trials of one test, and sort them into good, bad and untestable.

A trial is bad only if it fails as the original did. Another error, a skip or an absent test makes the image untestable,
unless that is the state of one of the ends. A fault of the host is raised, and never stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from torchrepro.bisect.bisection import Bisection
from torchrepro.model.testid import is_case
from torchrepro.probe.journal import Journal
from torchrepro.probe.probe import Check, LayeredImage, Probe, ProbeResult
from torchrepro.probe.runner import RunnerError
from torchrepro.probe.trials import SKIPPED, Scope, Target, Trial
from torchrepro.results.runner_faults import NO_RUNNER
from torchrepro.search.posterior import Tally
from torchrepro.upstream.runtest import without_plugin
from torchrepro.util.digest import digest_of
from torchrepro.workspace.gpus import gpus_on_idle_host

State = tuple[str, str]  # A trial's result, and its signature.
ABSENT: State = ("absent", "")  # The test does not exist, which a skipped one does.
_MAX_MESSAGE = 2500
_BATCH = 8
_MAX_ALIKE_BATCHES = 4


@dataclass
class Judge:
    """The trials of one test in one scope. An image goes by its `LayeredImage.key`, or None if it has no binaries."""

    bisection: Bisection
    target: Target
    scope: Scope
    bad_key: Callable[[], str | None]  # The key of the bad end. Finding it may build that end.
    sought: State | None = None  # What counts as bad, if not the original failure: a skip, or absence.
    former: State | None = None  # What counts as good beside a pass: the good end's own failure.
    _varies_in_one_import: bool = False
    _alike_batches: int = 0

    @cached_property
    def _journal(self) -> Journal[Trial]:
        target, context = self.target, self.bisection.context
        # The plugin only watches, and the names of stored journals were made without it.
        step = structs.replace(without_plugin(target.step), image="", name="")
        gpus = [gpu.model for gpu in gpus_on_idle_host(context, step.needs).gpus]
        name = "tests-" + digest_of(target.id, target.variant, self.scope, step, gpus)
        return self.bisection.stored_images.journal(name, Trial)

    def probe(self, image: LayeredImage, target: Target, anew: bool) -> Probe:
        """Make the next probe of an image. `target` is the test, under its name there."""
        tries = 1 if anew else self._tries_at(image.key)
        return Probe(Check(target, self.scope, known_failure=self.expected), image, tries)

    def without_runner(self, key: str, error: RunnerError) -> Trial:
        """Make the untestable trial of an image whose runner does not start. The bad end's error is raised."""
        if key == self.bad_key():
            raise error
        return Trial("failed", NO_RUNNER, str(error), whole_file=True)

    def store(self, key: str, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._journal.add(key, structs.replace(trial, message=trial.message[:_MAX_MESSAGE]))

    def _tries_at(self, key: str) -> int:
        """Ask for a batch of forks only for a test that seems flaky. A steady one gets a new process each time."""
        if self.scope != "alone":
            return 1
        seems_flaky = self.seen(key).is_mixed or (key == self.bad_key() and self.seen(key).good)
        is_worth_a_batch = self._varies_in_one_import or (seems_flaky and self._alike_batches < _MAX_ALIKE_BATCHES)
        return _BATCH if is_worth_a_batch else 1

    def independent(self, probe: Probe, result: ProbeResult) -> Sequence[Trial]:
        """Count a batch as one trial, until the test has both passed and failed within one import.

        Forks share the hash seed and all else that is drawn at import. If that decides the test, they are one run.
        """
        trials = result.trials
        if probe.count > 1:
            self._varies_in_one_import |= {"passed", "failed"} <= {trial.result for trial in trials}
            self._alike_batches += not self._varies_in_one_import
        return trials if self._varies_in_one_import else trials[:1]

    def trials(self, key: str | None) -> list[Trial]:
        """Return the trials of this command. The host or the network may have changed since any earlier one."""
        return self._journal.added.get(key or "", [])

    @property
    def expected(self) -> str | None:
        """The signature of the original failure. With no record to go by, that is the first one on the bad end."""
        if self.target.expected is not None:
            return self.target.expected
        for trial in self.trials(self.bad_key()):
            # A file that fails only when it is run directly lacks what run_test.py sets up.
            lacks_set_up = trial.whole_file and self.scope == "alone"
            if trial.result == "failed" and not lacks_set_up:
                return trial.signature
        return None

    def seen(self, key: str | None) -> Tally:
        """Count the trials of this command."""
        return self._tally(self.trials(key))

    def remembered(self, key: str | None) -> Tally:
        """Count the trials that earlier commands stored."""
        return self._tally([self._with_full_signature(trial) for trial in self._journal.earlier.get(key or "", [])])

    def _with_full_signature(self, trial: Trial) -> Trial:
        """Complete a trial of an earlier release, which stored neither how a check failed nor which case of a file."""
        expected = self.expected or ""
        if self.scope == "command":
            is_short = trial.signature == "failed"
        else:
            is_short = not is_case(self.target.id) and expected.partition(": ")[2] == trial.signature
        return structs.replace(trial, signature=expected) if is_short and trial.result == "failed" else trial

    def forget(self) -> None:
        """Drop what earlier commands stored, with a warning."""
        if self._journal.earlier:
            self._journal.drop_earlier()
            self.bisection.context.progress.warn(
                f"{self.target.id} does not behave as its stored verdicts say, so they are dropped."
                " Something outside the images may have changed."
            )

    def tally_of(self, trial: Trial | None) -> Tally:
        """Count one trial. None stands for a run that had no image."""
        return self._tally([trial]) if trial else Tally(untestable=1)

    def _tally(self, trials: Sequence[Trial]) -> Tally:
        if not trials:
            return Tally()
        sought = self.sought or ("failed", self.expected)
        bad = sum(trial.state == sought for trial in trials)
        good = sum(trial.state != sought and self._is_good(trial) for trial in trials)
        return Tally(bad, good, untestable=len(trials) - bad - good)

    def _is_good(self, trial: Trial) -> bool:
        if self.sought:  # The question is whether the test runs, or exists. Tests often break before they are disabled.
            return not trial.whole_file and trial.state != ABSENT
        return trial.result == "passed" or trial.state == self.former

    def describe(self, trial: Trial) -> str:
        """Say in a few words how a trial went."""
        if trial.signature == NO_RUNNER:
            return "untestable, as the runner did not start"
        if trial.result == "failed":
            return "failed" if self.expected in (None, trial.signature) else "failed in another way"
        if trial.result == "passed":
            return "passed"
        if trial.signature == SKIPPED:
            return "skipped"
        return "untestable" if self.scope == "command" else "absent"
