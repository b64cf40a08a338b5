"""Store the trials of one test, and sort them into good, bad and untestable.

A trial is bad only if it fails as the original did. Another error, a skip or an absent test makes the image untestable,
unless that is the state of one of the ends. An error goes by its words until `numbers` is set, and from then on one
with other steady numbers is good. A fault of the host is raised, and never stored. A kill is one, unless the run had it
too or --memory set the limit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from msgspec import structs

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.hang_limits import HangLimits, recorded_pass
from torchrepro.bisect.stored_trials import as_signed_today
from torchrepro.model.run import Run
from torchrepro.probe.hangs import Patience
from torchrepro.probe.journal import Journal
from torchrepro.probe.probe import Check, LayeredImage, Probe, ProbeResult
from torchrepro.probe.runner import RunnerError
from torchrepro.probe.trials import (
    CUT_SHORT,
    FAILS_AT_EXIT,
    HANGS_AT_EXIT,
    KILLED,
    MATCHES,
    SKIPPED,
    XFAIL,
    Scope,
    Target,
    Trial,
    is_hang,
)
from torchrepro.results.check_output import error_shown
from torchrepro.results.runner_faults import NO_RUNNER
from torchrepro.results.signature import (
    Numbers,
    is_unexpected_success,
    numbers_differ,
    numbers_in,
    varying_among,
    with_its_numbers,
)
from torchrepro.search.posterior import Tally
from torchrepro.upstream.runtest import without_plugin
from torchrepro.util.digest import digest_of
from torchrepro.workspace.gpus import gpus_on_idle_host

State = tuple[str, str]  # A trial's result, and its signature.
ABSENT: State = ("absent", "")  # The test does not exist, which a skipped one does.
_MAX_MESSAGE = 2500
_BATCH = 8
_MAX_ALIKE_BATCHES = 4
_AT_EXIT = (HANGS_AT_EXIT, FAILS_AT_EXIT)
_OF_A_LIST = "please remove"  # A test in one of Dynamo's lists of expected failures skips itself when it fails.


@dataclass
class SteadyNumbers:
    """The numbers of the bad end's error, and the positions at which runs of one image have had different ones."""

    numbers: Numbers
    varying: set[int]


@lru_cache(maxsize=1000)
def _error_of(message: str, scope: Scope) -> tuple[str, Numbers]:
    error = with_its_numbers(error_shown(message) if scope == "command" else message)
    return error, numbers_in(error)


@dataclass
class Judge:
    """The trials of one test in one scope. An image goes by its `LayeredImage.key`, or None if it has no binaries."""

    bisection: Bisection
    target: Target
    scope: Scope
    bad_key: Callable[[], str | None]  # The key of the bad end. Finding it may build that end.
    sought: State | None = None  # What counts as bad, if not the original failure: a skip, or absence.
    former: State | None = None  # What counts as good beside a pass: the good end's own failure.
    numbers: SteadyNumbers | None = None
    good_run: Run | None = None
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
        tries = 1 if anew or is_hang(self.expected) else self._tries_at(image.key)
        check = Check(target, self.scope, known_failure=self.expected)
        return Probe(check, image, tries, patience=self._patience(image.key, anew))

    @cached_property
    def _limits(self) -> HangLimits:
        return HangLimits(self.scope, self.target.step.needs.timeout)

    @cached_property
    def _recorded_pass(self) -> float | None:
        return recorded_pass(self.good_run, self.target, self.scope) if self.good_run else None

    def _patience(self, key: str, anew: bool) -> Patience:
        limits = self._limits
        if not is_hang(self.expected):
            return limits.for_another_failure() if self.expected else limits.full()
        is_recorded = self.target.expected is not None and key == self.bad_key()
        only_guides = limits.slowest_pass is not None and not anew
        return limits.short(self._recorded_pass) if is_recorded or only_guides or self._has_hung(key) else limits.full()

    def _has_hung(self, key: str) -> bool:
        return any(is_hang(trial.signature) and not trial.is_cut_short for trial in self.trials(key))

    def _timed(self, trial: Trial, result: ProbeResult) -> Trial:
        """Mark a hang that was not waited out, or learn from a pass how long to wait."""
        if is_hang(trial.signature) and self._limits.is_cut_short(result.watch):
            return structs.replace(trial, message=f"{trial.message}\n{CUT_SHORT}")
        if self._for_this_question(trial).result == "passed" and self._limits.add_pass(
            result.step.record.duration, result.watch
        ):
            for key, trials in self._journal.added.items():
                trials[:] = [one for one in trials if not one.is_cut_short or self._has_hung(key)]
        return trial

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
        trials = result.trials if probe.count > 1 else [self._timed(result.trials[0], result)]
        if probe.count > 1:
            self._varies_in_one_import |= {"passed", "failed"} <= {trial.result for trial in trials}
            self._alike_batches += not self._varies_in_one_import
        return trials if self._varies_in_one_import else trials[:1]

    def trials(self, key: str | None) -> list[Trial]:
        """Return the trials of this command. The host or the network may have changed since any earlier one."""
        return list(map(self._for_this_question, self._journal.added.get(key or "", [])))

    def _for_this_question(self, trial: Trial) -> Trial:
        """Read as a pass a run in which the test did what it should, and which lacks the failure that is sought."""
        if trial.signature not in (*_AT_EXIT, SKIPPED) or self.sought or not (expected := self.expected):
            return trial
        if trial.signature in _AT_EXIT:
            return trial if expected in _AT_EXIT else Trial("passed")
        # Any other exception is what the mark expects, so then a commit took the mark away.
        ran = trial.message == XFAIL or _OF_A_LIST in expected
        is_despite_mark = is_unexpected_success(expected) or expected in ("crashed", "timed-out", KILLED)
        return Trial("passed") if ran and is_despite_mark else trial

    def error_of(self, trial: Trial) -> str:
        """Return a failure's error, with the lines that have its numbers."""
        return _error_of(trial.message, self.scope)[0]

    def numbers_of(self, trial: Trial) -> Numbers:
        """List the numbers of a failure's error. A timeout or a crash has none."""
        has_none = is_hang(trial.signature) or trial.signature.endswith(("crashed", KILLED, FAILS_AT_EXIT, MATCHES))
        return () if has_none or trial.signature.startswith("SIG") else _error_of(trial.message, self.scope)[1]

    def _has_other_numbers(self, trial: Trial) -> bool:
        steady = self.numbers
        if steady is None or trial.state != ("failed", self.expected):
            return False
        return numbers_differ(self.numbers_of(trial), steady.numbers, steady.varying)

    @property
    def expected(self) -> str | None:
        """The signature of the original failure. With no record to go by, the first that the bad end has twice.

        Until one has come twice, it is the first of all.
        """
        if self.target.expected is not None:
            return self.target.expected
        seen: list[str] = []
        for trial in self._journal.added.get(self.bad_key() or "", []):
            # A file that fails only when it is run directly lacks what run_test.py sets up.
            lacks_set_up = trial.whole_file and self.scope == "alone"
            if trial.result == "failed" and not lacks_set_up:
                if trial.signature in seen:
                    return trial.signature
                seen.append(trial.signature)
        return next(iter(seen), None)

    def seen(self, key: str | None) -> Tally:
        """Count the trials of this command."""
        trials = self.trials(key)
        if self.numbers:  # A number that seemed steady may turn out not to be.
            alike = (trial for trial in trials if trial.state == ("failed", self.expected))
            self.numbers.varying |= varying_among(map(self.numbers_of, alike))
        return self._tally(trials)

    def remembered(self, key: str | None) -> Tally:
        """Count the trials that earlier commands stored."""
        stored = self._journal.earlier.get(key or "", [])
        return self._tally([as_signed_today(trial, self.expected, self.target.id, self.scope) for trial in stored])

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
        trials = list(map(self._for_this_question, trials))
        other = sum(map(self._has_other_numbers, trials))
        bad = sum(trial.state == sought for trial in trials) - other
        good = sum(trial.state != sought and self._is_good(trial) for trial in trials) + other
        return Tally(bad, good, untestable=len(trials) - bad - good)

    def _is_good(self, trial: Trial) -> bool:
        if self.sought:  # The question is whether the test runs, or exists. Tests often break before they are disabled.
            return not trial.whole_file and trial.state != ABSENT
        return trial.result == "passed" or trial.state == self.former

    def describe(self, trial: Trial) -> str:
        """Say in a few words how a trial went."""
        trial = self._for_this_question(trial)
        if self._has_other_numbers(trial):
            return "failed with other numbers"
        if trial.signature == NO_RUNNER:
            return "untestable, as the runner did not start"
        if trial.result == "failed":
            return "failed" if self.expected in (None, trial.signature) else "failed in another way"
        if trial.result == "passed":
            return "passed"
        if trial.signature == SKIPPED:
            return "expected to fail" if trial.message == XFAIL else "skipped"
        return "untestable" if self.scope == "command" else "absent"
