"""Decide how a step ended, from its exit code, its log and its results."""

import signal
from dataclasses import dataclass

from torchrepro.model.plan import Step
from torchrepro.model.record import Counts, Outcome, StepRecord
from torchrepro.results.build_errors import first_error, host_fault, network_fault
from torchrepro.results.cases import Results
from torchrepro.results.run_test_log import Markers
from torchrepro.runner.gpu_gate import gpu_problem
from torchrepro.util.units import show_duration, show_size

_STOP_SIGNALS = {128 + 1: "SIGHUP", 128 + signal.SIGINT: "SIGINT", 128 + signal.SIGTERM: "SIGTERM"}
_SIGKILL = 128 + 9
# Stored records are recognised by this text, so it must not change.
DISK_FULL = "The disk is full. Free some space: `torchrepro gc`."


@dataclass(frozen=True)
class StepVerdict:
    """A step's outcome and message, and whether the steps after it are skipped."""

    outcome: Outcome
    message: str = ""
    stops_run: bool = False


def timeout_message(step: Step) -> str:
    return f"Timed out after {show_duration(step.needs.timeout)}."


def _killed(what: str, step: Step, host_memory: int) -> StepVerdict:
    limit = step.needs.memory
    room = f"the limit is {show_size(limit)}" if limit else f"no limit is set; the host has {show_size(host_memory)}"
    return StepVerdict(
        "killed", f"{what} was killed by a SIGKILL that we did not send, probably out of memory ({room})."
    )


def may_be_out_of_memory(step: StepRecord) -> bool:
    """Tell whether a SIGKILL ended the step or a process in it. The kernel sends no other signal for lack of memory."""
    return step.outcome == "killed" and step.exit_code not in _STOP_SIGNALS


def outside_cause(step: Step, code: int | None, engine_fault: str | None, host_memory: int) -> StepVerdict | None:
    """Judge a step that the engine or a signal from outside ended. Returns None for any other."""
    if engine_fault:
        return StepVerdict("error", engine_fault, stops_run=True)
    if code == _SIGKILL:
        return _killed("The container", step, host_memory)
    if code in _STOP_SIGNALS:
        return StepVerdict("killed", f"The container was stopped by a {_STOP_SIGNALS[code]} that we did not send.")
    return None


def judge_tests(
    step: Step, results: Results, counts: Counts, markers: Markers, code: int | None, memory: int
) -> StepVerdict:
    if (results.lost_reports or counts.failed) and markers.mentions_sigkill():
        return _killed("A test", step, memory)
    if results.runner_fault:
        return StepVerdict("error", results.runner_fault)
    if code is None:
        return StepVerdict("timed-out", timeout_message(step))
    if counts.failed:
        return StepVerdict("failed", results.also_wrong)
    return StepVerdict("passed") if counts.executed else StepVerdict("empty", "No test case executed.")


def judge_build_step(step: Step, markers: Markers, code: int | None, memory: int) -> StepVerdict:
    """Judge a step of a build. It is `failed` only if the commit is to blame, and else an `error`."""
    if code == 0:
        return StepVerdict("passed")
    if code is None:
        return StepVerdict("error", timeout_message(step), stops_run=True)
    if markers.mentions_full_disk():
        return StepVerdict("error", DISK_FULL, stops_run=True)
    if markers.mentions_sigkill():
        return _killed("A compiler", step, memory)
    if fault := host_fault(markers.log):
        fix = "Check its memory, disk and limits. A lower MAX_JOBS needs less memory."
        return StepVerdict("error", f"The build failed because of this host:\n{fault}\n{fix}", stops_run=True)
    cause = first_error(markers.log)
    if step.kind == "compile" and (fault := network_fault(cause, markers.log)):
        fix = "Check the network, and the platform's ca_bundle, pip_index and http_proxy."
        return StepVerdict("error", f"The build could not download something:\n{fault}\n{fix}", stops_run=True)
    # Nothing of PyTorch's is compiled in these two, and both use the network.
    outcome: Outcome = "error" if step.kind in ("toolchain", "install") else "failed"
    return StepVerdict(outcome, cause, stops_run=True)


def judge_gpu_count(markers: Markers, code: int | None, granted: int, fix: str) -> StepVerdict:
    problem = gpu_problem(markers.log.tail(1500), code, granted, fix)
    return StepVerdict("error", problem, stops_run=True) if problem else StepVerdict("passed")


def judge_libraries(markers: Markers, code: int | None) -> StepVerdict:
    """Judge the step that checks that torch loads the libraries under test."""
    if code == 0:
        return StepVerdict("passed")
    message = f"Nothing proves that the tests would use the libraries under test:\n{markers.log.tail(1500)}"
    return StepVerdict("error", message, stops_run=True)
