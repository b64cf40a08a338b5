"""Read what a step left behind, its log and its reports, and judge how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.engine.base import STARTED, Engine, Placement
from torchrepro.engine.gpus import ACCESS_FIX, SELINUX_FIX
from torchrepro.model.record import CHECK, Case
from torchrepro.model.run import Run
from torchrepro.results import pytest_events
from torchrepro.results.cases import Ending, Results
from torchrepro.results.logscan import Log
from torchrepro.results.merging import merge
from torchrepro.results.run_test_log import Markers
from torchrepro.runner import checks, cut_off, full_disk, outcomes
from torchrepro.runner.outcomes import StepVerdict
from torchrepro.upstream.runtest import RUN_TEST
from torchrepro.util.state import free_space
from torchrepro.workspace.context import Context

_NEARLY_FULL = 2**20
_TIGHT = 4 * 2**30
_MAX_SUMMARY = 2**15


@dataclass(frozen=True)
class StepEnding:
    """Everything that was learnt from one step's output."""

    verdict: StepVerdict
    results: Results
    hints: tuple[str, ...]
    summary: str
    limits_ignored: bool


def read_ending(
    context: Context, run: Run, index: int, placement: Placement, code: int | None, earlier: Sequence[Case]
) -> StepEnding:
    """Judge a step that has ended. `earlier` has the cases that failed before the run was resumed."""
    with run.log(index).open("rb") as log:
        markers = Markers(Log(log))
        verdict, results = _judge(context, run, index, placement, markers, code)
        is_final = verdict.outcome not in ("error", "killed")
        cut_off.carry((case for case in earlier if case.step == index), results, is_final)
        if verdict.outcome in ("passed", "empty"):  # The earlier attempt may have added a failure.
            counts = results.counts()
            if counts.executed:
                verdict = StepVerdict("failed" if counts.failed else "passed")
        return StepEnding(
            verdict,
            results,
            hints=() if verdict.outcome in ("passed", "empty") else markers.hints(),
            summary=_summary(run.reports(index), run.record.steps[index].summaries),
            limits_ignored="Resource limits are not supported" in markers.log.text(0, 300),
        )


def _judge(
    context: Context, run: Run, index: int, placement: Placement, markers: Markers, code: int | None
) -> tuple[StepVerdict, Results]:
    step, memory, tail = run.record.steps[index], run.record.host.memory, markers.log.tail(1000)
    is_own_code = step.kind == "toolchain" or (step.kind == "command" and (run.reports(index) / STARTED).exists())
    fault = context.engine.fault(code, tail) if code and not is_own_code else None
    verdict = outcomes.outside_cause(step, code, fault, memory)
    is_disk_full = code != 0 and _is_disk_full(context.engine, run.path, markers)
    if is_disk_full:
        verdict = StepVerdict("error", outcomes.DISK_FULL, stops_run=True)
    if step.kind == "tests":
        timeout = outcomes.timeout_message(step) if code is None else ""
        ending = Ending(code, timeout, interrupted=verdict is not None, of_run_test=RUN_TEST in step.argv)
        read = pytest_events.merge if step.external else merge
        results = read(index, step.file, run.reports(index), markers, ending)
        if is_disk_full:
            full_disk.drop_failures(results, is_full=True)
        return verdict or outcomes.judge_tests(step, results, results.counts(), markers, code, memory), results
    if step.kind == "command":
        verdict = verdict or checks.judge_check(step, markers.log, code)
        if run.record.category != CHECK:
            return verdict, Results(index)
        return verdict, checks.as_case(index, step, verdict, context.engine.as_in_image(markers.log.tail(2**20)), code)
    if step.kind == "libraries":
        verdict = verdict or outcomes.judge_libraries(markers, code)
    if step.kind == "gpu-count":
        access = context.config.platform.gpu
        fix = f"{ACCESS_FIX[access.vendor] if access else ''} {SELINUX_FIX}"
        verdict = verdict or outcomes.judge_gpu_count(markers, code, len(placement.gpus.gpus), fix)
    return verdict or outcomes.judge_build_step(step, markers, code, memory), Results(index)


def _is_disk_full(engine: Engine, folder: Path, markers: Markers) -> bool:
    """Tell whether the disk filled, from both its free space and the log.

    Neither would do alone: a test may print the words on a healthy host, and a container's files are freed when it
    ends.
    """
    free = free_space(folder)
    return free < _NEARLY_FULL or (markers.mentions_full_disk() and min(free, engine.free_space()) < _TIGHT)


def _summary(reports: Path, names: tuple[str, ...]) -> str:
    """Join the text of the suite's summary files, for the record."""
    texts = []
    for name in names:
        try:
            with (reports / name).open(encoding="utf-8", errors="replace") as file:
                texts.append(file.read(_MAX_SUMMARY))
        except OSError:
            texts.append(f"The tests wrote no {name}.")
    return "\n".join(texts)[:_MAX_SUMMARY]
