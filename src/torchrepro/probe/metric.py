"""Read a number from one run of a check: its time, its peak memory, or a number that it prints.

docker/scripts/measure.py wraps the check. A test's time is what pytest reports, which leaves out import and collection.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs

from torchrepro.model.plan import Mount, Step
from torchrepro.probe.trials import Target, read_trial
from torchrepro.results.check_output import advice_for, shown
from torchrepro.results.logscan import Log
from torchrepro.runner.recorder import FinishedStep, Recorder
from torchrepro.util.text import first_line

UNITS = {"time": "s", "memory": "B"}  # Any other metric is a pattern for the output.
_SCRIPT = "torchrepro-measure.py"
SCRIPTS = {_SCRIPT: "measure.py"}
_MOUNT = Mount("input", f"/torchrepro/{_SCRIPT}", file=_SCRIPT)
_FIGURES = "torchrepro-measured.json"
_SEARCHED_BYTES = 2**24  # At the end of the output.
_SHOWN_BYTES = 2**14
_LARGEST = 1e100  # Its square must still be a float.
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


@dataclass(frozen=True)
class NoNumber:
    """Why a run gave no number."""

    cause: str  # The rest of a sentence that starts with "the check".
    fix: str
    output: str = ""


def measuring(step: Step, metric: str) -> Step:
    """Wrap a step in the script that measures it."""
    reports = next(mount.target for mount in step.needs.mounts if mount.volume == "reports")
    wanted = metric if metric in UNITS else "output"
    env = dict(step.env)
    if step.kind == "tests" and wanted == "output":  # pytest would swallow what a passing test prints.
        env["PYTEST_ADDOPTS"] = f"{env.get('PYTEST_ADDOPTS', '')} --capture=no".strip()
    return structs.replace(
        step,
        argv=("python", _MOUNT.target, f"{reports}/{_FIGURES}", wanted, *step.argv),
        env=env,
        needs=structs.replace(step.needs, mounts=(*step.needs.mounts, _MOUNT)),
    )


def read_number(recorder: Recorder, target: Target, metric: str, finished: FinishedStep) -> float | NoNumber:
    """Read the number of a step that `measuring` made, or say why there is none, with the end of its output."""
    reading = _why_it_failed(target, finished) or _number(recorder, metric, finished)
    if not isinstance(reading, NoNumber):
        return reading
    ended, detail = finished.record, recorder.mask(finished.index).text(reading.output)
    with recorder.run.log(finished.index).open("rb") as file:
        output = shown(recorder.context.engine.as_in_image(Log(file).tail(_SHOWN_BYTES)), detail)
    if ended.kind == "command":
        advice = advice_for(output) if ended.exit_code else ""
        return NoNumber(reading.cause, advice or reading.fix, output)
    return replace(reading, output=detail or output)


def number_in(output: str, pattern: str) -> float | NoNumber:
    """Read the number in a pattern's group. The last match counts, as a benchmark prints its result at the end."""
    text = None
    for match in re.finditer(pattern, output, re.MULTILINE):
        text = next((group.strip() for group in match.groups() if group is not None), text)
    if text is None:
        return NoNumber("prints nothing that matches the pattern", "Make --metric match a line of its output.")
    with suppress(ValueError):
        number = float(text.replace(",", "") if _GROUPED_DIGITS.fullmatch(text) else text)
        if abs(number) < _LARGEST:
            return number
    cause = "prints something other than a finite number in the pattern's group"
    return NoNumber(cause, "Put the group around the number alone.", f"The group holds: {first_line(text)}")


def _why_it_failed(target: Target, finished: FinishedStep) -> NoNumber | None:
    """Refuse a run that did not pass. It did other work than one that passed, so its number would mean nothing."""
    ended = finished.record
    if ended.outcome == "timed-out":
        return NoNumber("runs out of time", "Raise --timeout.")
    trial = read_trial(target, ended, finished.results) if ended.kind == "tests" else None
    if ended.outcome == "empty" or (trial and trial.result == "absent"):
        return NoNumber("is skipped or does not exist", "Name an end on which it runs.")
    if ended.outcome != "passed" or (trial and trial.result != "passed"):
        fix = "It has to pass on both ends. Leave out --metric to search for the failure."
        return NoNumber(f"fails with exit code {ended.exit_code}", fix, trial.message if trial else "")
    return None


def _number(recorder: Recorder, metric: str, finished: FinishedStep) -> float | NoNumber:
    if metric not in UNITS:
        with recorder.log_to_parse(finished.index).open("rb") as file:
            return number_in(Log(file).tail(_SEARCHED_BYTES), metric)
    if metric == "time" and finished.results.cases:
        return round(sum(case.seconds for case in finished.results.cases.values()), 6)
    return _measured(recorder.run.reports(finished.index) / _FIGURES, metric)


def _measured(path: Path, metric: str) -> float | NoNumber:
    with suppress(OSError, ValueError):
        figure = msgspec.json.decode(path.read_bytes(), type=dict[str, float | None]).get(metric)
        if figure is not None and 0 <= figure < _LARGEST:
            return figure
    return NoNumber(f"left no figure for its {metric}", "Memory is measured on Linux only. Print a number instead.")
