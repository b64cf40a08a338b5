"""Run one test or check on any image, keep how it went, and judge that against the bad end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from msgspec import structs

from torchrepro.bisect.bisection import Bisection
from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.images.labels import COMMIT_LABEL
from torchrepro.model.plan import Step
from torchrepro.model.testid import is_case
from torchrepro.probe.forked import forked_trials
from torchrepro.probe.journal import Journal, Tried
from torchrepro.probe.trials import KILLED, SKIPPED, RunnerError, Target, Trial, Trials
from torchrepro.results.runner_faults import NO_RUNNER
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.search.posterior import Tally
from torchrepro.upstream.runtest import without_plugin
from torchrepro.util.digest import digest_of
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpus_on_idle_host

Scope = Literal["alone", "file", "command"]
State = tuple[str, str]  # A result, and its signature.
ABSENT: State = ("absent", "")  # Not even skipped.
_MAX_MESSAGE = 2500
_BATCH = 8
_MAX_ALIKE_BATCHES = 4
_IMAGE_VARIABLES = ("PATH", "CONDA_PREFIX")


def step_on(context: Context, step: Step, runnable: Image, binaries: Image) -> Step:
    """`runnable` is `binaries`, or has files laid over it."""
    env = dict(step.env)
    if "CONDA_PREFIX" in env:  # These lead to the Python of the image that the step was recorded on.
        env = {name: value for name, value in env.items() if name not in _IMAGE_VARIABLES}
    if COMMIT_LABEL not in binaries.labels:  # It is not one of ours, so its Python may be anywhere.
        env |= inspect(context, binaries, binaries.id).env
    return structs.replace(step, image=runnable.id, env=env)


@dataclass
class ImageOracle:
    """An image goes by a key, which says what it is made of, since an overlay has a new id each time."""

    bisection: Bisection
    target: Target
    scope: Scope
    bad_key: Callable[[], str | None]  # Finding it may build the bad end.
    sought: State | None = None  # What counts as bad, if not the original failure: a skip, or absence.
    former: State | None = None  # What counts as good beside a pass: the good end's own failure.
    _varies_in_one_import: bool = False
    _alike_batches: int = 0

    @cached_property
    def _journal(self) -> Journal[Tried]:
        target, context = self.target, self.bisection.context
        # The plugin only watches. Leaving it out keeps the name under which earlier releases stored their verdicts.
        step = structs.replace(without_plugin(target.step), image="", name="")
        gpus = [gpu.model for gpu in gpus_on_idle_host(context, step.needs).gpus]
        return self.bisection.stored_images.journal(
            "tests-" + digest_of(target.id, target.variant, self.scope, step, gpus), Tried
        )

    def tried(self, key: str | None) -> list[Tried]:
        """By this process. The host, the network and our reading of results may have changed since any other."""
        return self._journal.added.get(key or "", [])

    @property
    def expected(self) -> str | None:
        """With no record to go by, the original failure is the first one on the bad end."""
        if self.target.expected is not None:
            return self.target.expected
        for tried in self.tried(self.bad_key()):
            # A file that fails only when it is run directly lacks what run_test.py sets up.
            lacks_set_up = tried.whole_file and self.scope == "alone"
            if tried.result == "failed" and not lacks_set_up:
                return tried.signature
        return None

    def seen(self, key: str | None) -> Tally:
        return self._tally(self.tried(key))

    def remembered(self, key: str | None) -> Tally:
        return self._tally([self._migrated(tried) for tried in self._journal.earlier.get(key or "", [])])

    def _migrated(self, tried: Tried) -> Tried:
        """Earlier releases kept neither how a check failed, nor which case of a whole file did."""
        expected = self.expected or ""
        if self.scope == "command":
            is_short = tried.signature == "failed"
        else:
            is_short = not is_case(self.target.id) and expected.partition(": ")[2] == tried.signature
        return structs.replace(tried, signature=expected) if is_short and tried.result == "failed" else tried

    def forget(self) -> None:
        if self._journal.earlier:
            self._journal.drop_earlier()
            self.bisection.context.progress.warn(
                f"{self.target.id} does not behave as its stored verdicts say, so they are dropped."
                " Something outside the images may have changed."
            )

    def _tally(self, runs: Sequence[Tried]) -> Tally:
        if not runs:
            return Tally()
        sought = self.sought or ("failed", self.expected)
        bad = sum(tried.state == sought for tried in runs)
        good = sum(tried.state != sought and self._is_good(tried) for tried in runs)
        return Tally(bad, good, untestable=len(runs) - bad - good)

    def _is_good(self, tried: Tried) -> bool:
        if self.sought:  # It is asked whether the test runs, or is there. Tests often break before they are disabled.
            return not tried.whole_file and tried.state != ABSENT
        return tried.result == "passed" or tried.state == self.former

    def describe(self, tried: Tried) -> str:
        if tried.signature == NO_RUNNER:
            return "untestable, as the runner did not start"
        if tried.result == "failed":
            return "failed" if self.expected in (None, tried.signature) else "failed in another way"
        if tried.result == "passed":
            return "passed"
        return "skipped" if tried.signature == SKIPPED else "untestable" if self.scope == "command" else "absent"

    def run(self, key: str, runnable: Image, binaries: Image, renamed: Target | None = None) -> None:
        bisection, trials = self.bisection, Trials(self.bisection.recorder)
        step = step_on(bisection.context, (renamed or self.target).step, runnable, binaries)
        target = replace(renamed or self.target, step=step)
        if step.needs.max_gpus and not bisection.gpus_counted:
            trials.check(gpu_count_step(step))
            bisection.gpus_counted = True
        try:
            found = self._try(trials, target, key)
        except RunnerError as error:
            if key == self.bad_key():
                raise
            found = [Trial("failed", NO_RUNNER, str(error), whole_file=True)]  # Which makes the commit untestable.
        # A GPU that drops out turns into skips and errors, which must not be stored as verdicts.
        known = (self.expected, KILLED)
        if step.needs.max_gpus and any(one.result != "passed" and one.signature not in known for one in found):
            trials.check(gpu_count_step(step))
        bisection.budget.probes += len(found)
        for one in found:
            message = one.message[:_MAX_MESSAGE]
            self._journal.add(
                Tried(key=key, result=one.result, signature=one.signature, message=message, whole_file=one.whole_file)
            )

    def _try(self, trials: Trials, target: Target, key: str) -> list[Trial]:
        if self.scope == "command":
            return [trials.command(target.step)]
        if self.scope == "file":
            return trials.with_file([target])
        may_vary = self.seen(key).is_mixed or (key == self.bad_key() and self.seen(key).good)
        if not (self._varies_in_one_import or (may_vary and self._alike_batches < _MAX_ALIKE_BATCHES)):
            return [trials.alone(target)]
        # Forks share the hash seed and all else that is drawn at import. If that decides the test, they are one run.
        batch = forked_trials(trials, target, _BATCH)
        self._varies_in_one_import |= {"passed", "failed"} <= {trial.result for trial in batch}
        self._alike_batches += not self._varies_in_one_import
        return batch if self._varies_in_one_import else batch[:1]
