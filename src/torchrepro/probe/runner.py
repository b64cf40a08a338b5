"""Run probes: make the image, run the step, and read its result.

A result comes back from the call that ran it, and nothing here judges it or stores it. Probes share only the record,
the images that have been made, and the first count of the GPUs.
"""

from dataclasses import dataclass, field, replace

from msgspec import structs

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.images.labels import COMMIT_LABEL
from torchrepro.model.plan import Step
from torchrepro.probe import forked, metric, ordered
from torchrepro.probe.probe import Check, LayeredImage, Probe, ProbeResult
from torchrepro.probe.trials import KILLED, make_scratch, read_check, read_trial, step_of
from torchrepro.results.logscan import Log
from torchrepro.results.runner_faults import is_absent_file
from torchrepro.runner.conclusion import lacks_runner
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.runner.recorder import FinishedStep, Recorder
from torchrepro.util.errors import InfraError
from torchrepro.util.signals import raise_if_cancelled

_CHECK_OUTPUT = 2**20  # A compiler's error can quote a whole graph.
_IMAGE_VARIABLES = ("PATH", "CONDA_PREFIX")


class RunnerError(InfraError):
    """run_test.py or pytest did not work on this image, which says nothing about the test."""


@dataclass
class ProbeRunner:
    """Runs probes as steps of one record.

    With `counts_gpus`, it checks that torch sees its GPUs before the first probe that needs any, and again after each
    unexpected result. A GPU that drops out turns into skips and errors, which must not be blamed on a commit.
    """

    recorder: Recorder
    counts_gpus: bool = False
    _has_counted_gpus: bool = False
    _images: dict[str, Image | None] = field(default_factory=dict)  # By key.

    def run(self, probe: Probe) -> ProbeResult:
        """Run a probe. Raises InfraError, or its subclass RunnerError, if the run says nothing about the test."""
        check = self._on_image(probe.check, probe.image) if probe.image else probe.check
        if not self._has_counted_gpus:
            self._count_gpus(check)
        try:
            result = self._run_check(check, probe.count)
        except RunnerError:
            self._count_gpus(check)
            raise
        if _is_unexpected(result, check):
            self._count_gpus(check)
        return result

    def make_image(self, image: LayeredImage) -> Image | None:
        """Lay the layers over the base, once for each key. Returns None if one of them cannot be laid."""
        if not image.layers:
            return image.base
        if image.key not in self._images:
            below = self.make_image(LayeredImage(image.base, image.layers[:-1]))
            self._images[image.key] = image.layers[-1].lay(below) if below else None
        return self._images[image.key]

    def has_made(self, image: LayeredImage) -> bool:
        return not image.layers or self._images.get(image.key) is not None

    def run_step(self, step: Step) -> FinishedStep:
        """Run a step as it is, for work that is no probe, such as counting GPUs. A fault of the host is raised."""
        raise_if_cancelled()
        index, placement = self.recorder.place(structs.replace(step, must_execute=False))
        if "TEMP_DIR" in step.env:
            make_scratch(placement)
        finished = self.recorder.observe(index, placement)
        ended = finished.record
        if lacks_runner(ended):
            if not is_absent_file(ended.message):
                raise RunnerError(ended.message)
        elif ended.outcome == "error":
            raise InfraError(f"{ended.name}: {ended.message}")
        return finished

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

    def _count_gpus(self, check: Check) -> None:
        if self.counts_gpus and check.target.step.needs.max_gpus:
            self.run_step(gpu_count_step(check.target.step))
            self._has_counted_gpus = True

    def _run_check(self, check: Check, count: int) -> ProbeResult:
        recorder, target = self.recorder, check.target
        step = step_of(recorder.context, target, check.scope)
        if check.metric:
            self._pin_scripts(metric.SCRIPTS)
            finished = self.run_step(metric.measuring(step, check.metric))
            _raise_if_killed(finished)
            return ProbeResult(finished, number=metric.read_number(recorder, target, check.metric, finished))
        if check.scope == "command":
            finished = self.run_step(step)
            _raise_if_killed(finished)
            return ProbeResult(finished, (read_check(finished.record, self._output_of(finished)),))
        if check.after is not None:
            step, order_file = ordered.running_after(step, target.id, check.after)
            self._pin_scripts(ordered.SCRIPTS)
            recorder.pin(order_file)
        elif count > 1 and check.scope == "alone" and forked.can_fork(step, recorder.record.host.isolated):
            self._pin_scripts(forked.SCRIPTS)
            finished = self.run_step(forked.forking(step, target.id, count, recorder.record.host.isolated))
            return ProbeResult(finished, forked.read_tries(target, finished))
        finished = self.run_step(step)
        return ProbeResult(finished, (read_trial(target, finished.record, finished.results),))

    def _pin_scripts(self, files: dict[str, str]) -> None:
        """Add scripts to the record's inputs. `files` maps each one's name there to its name in docker/scripts."""
        pinned = self.recorder.record.inputs
        self.recorder.pin({name: (SCRIPTS / file).read_bytes() for name, file in files.items() if name not in pinned})

    def _output_of(self, finished: FinishedStep) -> str:
        with self.recorder.run.log(finished.index).open("rb") as log:
            return self.recorder.context.engine.as_in_image(Log(log).tail(_CHECK_OUTPUT))


def _raise_if_killed(finished: FinishedStep) -> None:
    if finished.record.outcome == "killed":
        raise InfraError(f"{finished.record.name}: {finished.record.message}")


def _is_unexpected(result: ProbeResult, check: Check) -> bool:
    if isinstance(result.number, metric.NoNumber):
        return True
    known = (check.known_failure, KILLED)
    return any(trial.result != "passed" and trial.signature not in known for trial in result.trials)
