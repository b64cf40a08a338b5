"""Run probes: make the image, run the step, and read its result.

A result comes back from the call that ran it, and nothing here judges it or stores it. Probes share only the record,
the images that have been made, and the first count of the GPUs. When they run side by side, only the making of images
and the containers have threads of their own.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import Image, Placement
from torchrepro.engine.container import ContainerEngine
from torchrepro.engine.gpus import Allocation
from torchrepro.images.contents import inspect
from torchrepro.images.labels import COMMIT_LABEL
from torchrepro.model.plan import Step
from torchrepro.probe import forked, metric, ordered
from torchrepro.probe.hangs import HangWatch, Patience
from torchrepro.probe.probe import Check, LayeredImage, Probe, ProbeResult
from torchrepro.probe.trials import KILLED, Target, make_scratch, read_check, read_trial, step_of
from torchrepro.results.exits import HUNG_AT_EXIT
from torchrepro.results.logscan import Log
from torchrepro.results.runner_faults import is_absent_file
from torchrepro.runner.conclusion import lacks_runner
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.runner.outcomes import may_be_out_of_memory
from torchrepro.runner.parallel import on_threads
from torchrepro.runner.recorder import FinishedStep, Recorder
from torchrepro.util.errors import InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.workspace.gpus import gpus_on_idle_host

_CHECK_OUTPUT = 2**20  # A compiler's error can quote a whole graph.
_IMAGE_VARIABLES = ("PATH", "CONDA_PREFIX")


class RunnerError(InfraError):
    """run_test.py or pytest did not work on this image, which says nothing about the test."""


@dataclass
class ProbeRunner:
    """Runs probes as steps of one record.

    With `counts_gpus`, it checks that torch sees its GPUs before the first probe that gets them, and again after each
    unexpected result. A GPU that drops out turns into skips and errors, which must not be blamed on a commit.
    """

    recorder: Recorder
    counts_gpus: bool = False
    _counted: set[Allocation] = field(default_factory=set)
    _images: dict[str, Image | None] = field(default_factory=dict)  # By key.
    _making: dict[str, threading.Lock] = field(default_factory=dict)

    def run(self, probe: Probe) -> ProbeResult:
        """Run a probe. Raises InfraError, or its subclass RunnerError, if the run says nothing about the test."""
        slot = gpus_on_idle_host(self.recorder.context, probe.check.target.step.needs)
        ready = self._ready(probe, slot)
        try:
            finished, watch = self._watched(ready, *self._place(self._step(ready), slot))
            if plainer := _after_a_wrong_stop(ready, finished, watch):
                return self.run(replace(plainer, check=probe.check))
            return replace(self._result(ready, finished, slot), watch=watch)
        except InfraError:
            if not ready.riders:
                raise
        return self.run(replace(probe, riders=()))  # One of them may be the cause.

    def _watched(self, probe: Probe, index: int, placement: Placement) -> tuple[FinishedStep, HangWatch]:
        watch = HangWatch(probe.patience)
        gives_up = None if probe.patience == Patience() else watch.gives_up
        return self.recorder.observe(index, placement, gives_up=gives_up), watch

    def run_together(self, probes: Sequence[Probe], slots: Sequence[Allocation]) -> list[ProbeResult | None]:
        """Run probes side by side, started in order and each in its slot. The slots must have been claimed.

        None stands for a run that says nothing about the test. Only a run alone can tell whose fault that is.
        """
        recorder, slots = self.recorder, slots[: len(probes)]
        try:
            ready = [self._ready(probe, slot) for probe, slot in zip(probes, slots, strict=True)]
        except InfraError:
            return [None] * len(probes)
        steps = [self._step(probe) for probe in ready]
        places = map(self._place, steps, slots)
        runs = [partial(self._watched, probe, *place) for probe, place in zip(ready, places, strict=True)]
        recorder.record.side_by_side = max(recorder.record.side_by_side, len(runs))
        recorder.context.progress.side_by_side = True
        try:
            ended = on_threads(runs, len(runs))
        finally:
            recorder.context.progress.side_by_side = False
        return list(map(self._result_if_any, ready, ended, slots))

    def _result_if_any(
        self, probe: Probe, ended: Future[tuple[FinishedStep, HangWatch]], slot: Allocation
    ) -> ProbeResult | None:
        with suppress(InfraError):
            finished, watch = ended.result()
            if not _after_a_wrong_stop(probe, finished, watch):
                return replace(self._result(probe, finished, slot), watch=watch)
        return None

    def make_image(self, image: LayeredImage) -> Image | None:
        """Lay the layers over the base, once for each key. Returns None if one of them cannot be laid."""
        if not image.layers:
            return image.base
        with self._making.setdefault(image.key, threading.Lock()):
            if image.key not in self._images:
                below = self.make_image(LayeredImage(image.base, image.layers[:-1]))
                self._images[image.key] = image.layers[-1].lay(below) if below else None
        return self._images[image.key]

    def make_images(self, images: Sequence[LayeredImage | None]) -> list[Image | None]:
        """Make several images at the same time."""
        missing = [image for image in images if image and not self.has_made(image)]
        if len(missing) > 1:
            _ = self.recorder.context.workspace.scripts  # Copied once, before two threads ask for it.
            for made in on_threads([partial(self.make_image, image) for image in missing], len(missing)):
                with suppress(InfraError):  # It is tried again below, alone.
                    made.result()
        return [self.make_image(image) if image else None for image in images]

    def has_made(self, image: LayeredImage) -> bool:
        return not image.layers or self._images.get(image.key) is not None

    def run_step(self, step: Step, slot: Allocation | None = None) -> FinishedStep:
        """Run a step as it is, for work that is no probe, such as counting GPUs. A fault of the host is raised."""
        finished = self.recorder.observe(*self._place(step, slot))
        _raise_any_fault(finished)
        return finished

    def _place(self, step: Step, slot: Allocation | None) -> tuple[int, Placement]:
        raise_if_cancelled()
        index, placement = self.recorder.place(structs.replace(step, must_execute=False))
        if "TEMP_DIR" in step.env:
            make_scratch(placement)
        return index, replace(placement, gpus=slot or placement.gpus)

    def _ready(self, probe: Probe, slot: Allocation) -> Probe:
        """Put a probe on its image, take away the forks that it cannot have, and count GPUs that are new."""
        check = self._on_image(probe.check, probe.image) if probe.image else probe.check
        if slot not in self._counted:
            self._count_gpus(check, slot)
        is_plain = check.scope == "alone" and check.after is None and not check.metric
        if is_plain and forked.can_fork(check.target.step, self.recorder.context.engine):
            return replace(probe, check=check)
        return replace(probe, check=check, count=1, riders=())

    def _on_image(self, check: Check, image: LayeredImage) -> Check:
        """Move a check from the image on which it was recorded to this one."""
        made = self.make_image(image)
        assert made, "A caller whose layers can fail asks `make_image` first."
        env = dict(check.target.step.env)
        if "CONDA_PREFIX" in env:  # These lead to the Python of the other image.
            env = {name: value for name, value in env.items() if name not in _IMAGE_VARIABLES}
        if COMMIT_LABEL not in image.base.labels:  # torchrepro did not build it, so its Python may be anywhere.
            env |= inspect(self.recorder.context, image.base, image.base.id).env
        step = structs.replace(check.target.step, image=made.id, env=env)
        return replace(check, target=replace(check.target, step=step))

    def _count_gpus(self, check: Check, slot: Allocation) -> None:
        if self.counts_gpus and check.target.step.needs.max_gpus:
            self.run_step(gpu_count_step(check.target.step, self.recorder.context.config.platform.gpu), slot)
            self._counted.add(slot)

    def _step(self, probe: Probe) -> Step:
        """Make a probe's step, and pin the files that it mounts."""
        recorder, check, test = self.recorder, probe.check, probe.check.target.id
        step = step_of(recorder.context, check.target, check.scope)
        if check.metric:
            self._pin_scripts(metric.SCRIPTS)
            return metric.measuring(step, check.metric)
        if check.after is not None:
            step, order_file = ordered.running_after(step, test, check.after)
            self._pin_scripts(ordered.SCRIPTS)
            recorder.pin(order_file)
        elif probe.count > 1 or probe.riders:
            self._pin_scripts(forked.SCRIPTS)
            return forked.forking(step, test, probe.count, recorder.record.host.isolated, probe.riders)
        return step

    def _result(self, probe: Probe, finished: FinishedStep, slot: Allocation) -> ProbeResult:
        """Read a probe's result, and count the GPUs again if it is unexpected."""
        try:
            _raise_any_fault(finished)
        except RunnerError:
            self._count_gpus(probe.check, slot)
            raise
        result = self._read(probe, finished)
        if _is_unexpected(result, probe):
            self._count_gpus(probe.check, slot)
        return result

    def as_read_in(self, finished: FinishedStep, target: Target) -> Target:
        """Return the target to read a step with. A kill under the user's own --memory is a failure like any other."""
        context = self.recorder.context
        is_limited = context.options.memory and isinstance(context.engine.inner, ContainerEngine)  # Only they set it.
        return replace(target, expected=KILLED) if is_limited and may_be_out_of_memory(finished.record) else target

    def _read(self, probe: Probe, finished: FinishedStep) -> ProbeResult:
        check, target = probe.check, self.as_read_in(finished, probe.check.target)
        if check.metric:
            _raise_if_killed(finished, target)
            return ProbeResult(finished, number=metric.read_number(self.recorder, target, check.metric, finished))
        if check.scope == "command":
            _raise_if_killed(finished, target)
            return ProbeResult(finished, (read_check(finished.record, self._output_of(finished)),))
        if probe.riders:
            trial, ridden = forked.read_shared(target, probe.riders, finished)
            return ProbeResult(finished, (trial,), riders=tuple(ridden))
        if probe.count > 1:
            return ProbeResult(finished, forked.read_tries(target, finished))
        return ProbeResult(finished, (read_trial(target, finished.record, finished.results),))

    def _pin_scripts(self, files: dict[str, str]) -> None:
        """Add scripts to the record's inputs. `files` maps each one's name there to its name in docker/scripts."""
        pinned = self.recorder.record.inputs
        self.recorder.pin({name: (SCRIPTS / file).read_bytes() for name, file in files.items() if name not in pinned})

    def _output_of(self, finished: FinishedStep) -> str:
        with self.recorder.run.log(finished.index).open("rb") as log:
            return self.recorder.context.engine.as_in_image(Log(log).tail(_CHECK_OUTPUT))


def _after_a_wrong_stop(probe: Probe, finished: FinishedStep, watch: HangWatch) -> Probe | None:
    """Return the probe to run instead, if this one was stopped in a way that leaves no true result."""
    if watch.has_given_up and (probe.count > 1 or probe.riders):  # The fork that hung has left nothing.
        return replace(probe, count=1, riders=())
    if watch.gave_up_at_exit and not any(
        case.message.startswith(HUNG_AT_EXIT) for case in finished.results.cases.values()
    ):
        return replace(probe, patience=Patience(probe.patience.run))  # The summary was another process's.
    return None


def _raise_any_fault(finished: FinishedStep) -> None:
    ended = finished.record
    if lacks_runner(ended):
        if not is_absent_file(ended.message):
            raise RunnerError(ended.message)
    elif ended.outcome == "error":
        raise InfraError(f"{ended.name}: {ended.message}")


def _raise_if_killed(finished: FinishedStep, target: Target) -> None:
    if finished.record.outcome == "killed" and target.expected != KILLED:
        raise InfraError(f"{finished.record.name}: {finished.record.message}")


def _is_unexpected(result: ProbeResult, probe: Probe) -> bool:
    if isinstance(result.number, metric.NoNumber):
        return True
    known = (probe.check.known_failure, KILLED)
    if any(trial and trial.result == "absent" for trial in result.riders):
        return True
    return any(trial.result != "passed" and trial.signature not in known for trial in result.trials)
