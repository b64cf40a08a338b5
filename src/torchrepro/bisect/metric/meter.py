"""Run a check once on any image, and read its number."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.oracle import step_on
from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import Image
from torchrepro.model.plan import Mount, Step
from torchrepro.model.record import StepRecord
from torchrepro.probe.trials import RunnerError, Target, Trials, read_trial
from torchrepro.results.cases import Results
from torchrepro.results.check_output import advice_for, shown
from torchrepro.results.logscan import Log
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.util.errors import InfraError
from torchrepro.util.text import first_line

UNITS = {"time": "s", "memory": "B"}
_SCRIPT = "torchrepro-measure.py"
_MOUNT = Mount("input", f"/torchrepro/{_SCRIPT}", file=_SCRIPT)
_FIGURES = "torchrepro-measured.json"
_SEARCHED_BYTES = 2**24  # At the end of the output.
_SHOWN_BYTES = 2**14
_LARGEST = 1e100  # Its square must still be a float.
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


@dataclass(frozen=True)
class NoNumber:
    cause: str  # It follows "the check".
    fix: str
    output: str = ""


def number_in(output: str, pattern: str) -> float | NoNumber:
    """From the last match, since a benchmark prints its result after its progress."""
    matches = re.finditer(pattern, output, re.MULTILINE)
    texts = [text for match in matches for text in [group for group in match.groups() if group is not None][:1]]
    if not texts:
        return NoNumber("prints nothing that matches the pattern", "Make --metric match a line of its output.")
    text = texts[-1].strip()
    with suppress(ValueError):
        if abs(number := float(text.replace(",", "") if _GROUPED_DIGITS.fullmatch(text) else text)) < _LARGEST:
            return number
    cause = "prints something other than a finite number in the pattern's group"
    return NoNumber(cause, "Put the group around the number alone.", f"The group holds: {first_line(text)}")


def _figure(path: Path, name: str) -> float | NoNumber:
    with suppress(OSError, ValueError):
        figure = msgspec.json.decode(path.read_bytes(), type=dict[str, float | None]).get(name)
        if figure is not None and 0 <= figure < _LARGEST:
            return figure
    return NoNumber(f"left no figure for its {name}", "Memory is measured on Linux only. Print a number instead.")


@dataclass
class Meter:
    bisection: Bisection
    target: Target
    metric: str

    def _wrapped(self, step: Step) -> Step:
        reports = next(mount.target for mount in step.needs.mounts if mount.volume == "reports")
        wanted = self.metric if self.metric in UNITS else "output"
        env = dict(step.env)
        if step.kind == "tests" and wanted == "output":  # pytest would swallow what a passing test prints.
            env["PYTEST_ADDOPTS"] = f"{env.get('PYTEST_ADDOPTS', '')} --capture=no".strip()
        return structs.replace(
            step,
            argv=("python", _MOUNT.target, f"{reports}/{_FIGURES}", wanted, *step.argv),
            env=env,
            needs=structs.replace(step.needs, mounts=(*step.needs.mounts, _MOUNT)),
        )

    def read(self, runnable: Image, binaries: Image) -> float | NoNumber:
        bisection, recorder = self.bisection, self.bisection.recorder
        trials = Trials(recorder)
        if _SCRIPT not in recorder.record.inputs:
            recorder.pin({_SCRIPT: (SCRIPTS / "measure.py").read_bytes()})
        target = replace(self.target, step=step_on(bisection.context, self.target.step, runnable, binaries))
        if target.step.needs.max_gpus and not bisection.gpus_counted:
            trials.check(gpu_count_step(target.step))
            bisection.gpus_counted = True
        index = len(recorder.record.steps)
        step = trials.step_alone(target) if target.can_run_alone else target.step
        try:
            ended, results = trials.run(self._wrapped(step), None)
        except RunnerError as error:
            return NoNumber("cannot run", "Name an end on which run_test.py and pytest work.", str(error))
        bisection.budget.probes += 1
        with recorder.log_to_parse(index).open("rb") as file:
            reading = self._trouble(ended, results) or self._number(results, Log(file), recorder.run.reports(index))
        if not isinstance(reading, NoNumber):
            return reading
        reading = replace(reading, output=recorder.mask(index).text(reading.output))
        with recorder.run.log(index).open("rb") as file:
            output = shown(bisection.context.engine.as_in_image(Log(file).tail(_SHOWN_BYTES)), reading.output)
        if step.needs.max_gpus:  # A GPU that drops out says nothing about the commit.
            trials.check(gpu_count_step(target.step))
        if ended.kind == "command":
            return NoNumber(reading.cause, (ended.exit_code and advice_for(output)) or reading.fix, output)
        return replace(reading, output=reading.output or output)

    def _trouble(self, ended: StepRecord, results: Results) -> NoNumber | None:
        """A run that failed did other work than one that passed, so its number would mean nothing."""
        if ended.outcome == "killed":
            raise InfraError(f"{ended.name}: {ended.message}")
        if ended.outcome == "timed-out":
            return NoNumber("runs out of time", "Raise --timeout.")
        trial = read_trial(self.target, ended, results) if ended.kind == "tests" else None
        if ended.outcome == "empty" or (trial and trial.result == "absent"):
            return NoNumber("is skipped or does not exist", "Name an end on which it runs.")
        if ended.outcome != "passed" or (trial and trial.result != "passed"):
            fix = "It has to pass on both ends. Leave out --metric to search for the failure."
            return NoNumber(f"fails with exit code {ended.exit_code}", fix, trial.message if trial else "")
        return None

    def _number(self, results: Results, log: Log, reports: Path) -> float | NoNumber:
        if self.metric not in UNITS:
            return number_in(log.tail(_SEARCHED_BYTES), self.metric)
        if self.metric == "time" and results.cases:  # The tests' own time, without import and collection.
            return round(sum(case.seconds for case in results.cases.values()), 6)
        return _figure(reports / _FIGURES, self.metric)
