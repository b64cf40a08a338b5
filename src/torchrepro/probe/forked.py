"""Make several tries on one import of a test file, each in a fork. The import is most of what a try costs.

The tries are of one test, or of a test and then of each of its riders: other tests of the file. A rider is cut off once
it has taken longer than the import, as it might then just as well have a process of its own. These forks exit without
tearing Python down, so they miss a failure at exit: bisect/runs.py keeps such a test out of them.

The tries share the hash seed, and all else that is random in the import. Each has the whole timeout, less the time that
the import took. docker/scripts/torchrepro_forks.py does the forking. Between tries it kills leftover processes, removes
new files, and puts back those that the import wrote.

A batch can be shorter than was asked. A repeated test's hang or kill ends it, and so does a try that changes a file
which cannot be put back. If the import leaves a thread, a process, a socket, shared memory or an open device, a fork
would not be like a new process, so the test runs once in the usual way. An import that opens the GPU's driver does so.
"""

import json
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from torchrepro.engine.base import Engine
from torchrepro.model.plan import CHECKOUT, REPORTS, Step
from torchrepro.model.testid import case_of
from torchrepro.probe.trials import Target, Trial, read_trial
from torchrepro.results.cases import Results
from torchrepro.runner.recorder import FinishedStep
from torchrepro.upstream import runtest
from torchrepro.util.errors import InfraError

_PLUGIN = "torchrepro_forks.py"
SCRIPTS = {name: name for name in (_PLUGIN, "torchrepro_snapshot.py")}
_NO_XDIST = ("-p", "no:xdist")  # With it, pytest-rerunfailures starts a thread to wait for workers.
_SPARE_SECONDS = 60  # For each try, to put the files back.


def can_fork(step: Step, engine: Engine) -> bool:
    """Tell whether the step has files and processes of its own, which can be cleared away between its tries."""
    return not (step.external or engine.runs_in_place) and (engine.isolated or sys.platform == "linux")


def forking(alone: Step, test: str, count: int, is_isolated: bool, riders: Sequence[Target] = ()) -> Step:
    """Turn the step that runs a test alone into one that tries it up to `count` times, or once with its riders."""
    step = runtest.with_plugin(alone, test, *SCRIPTS)
    seconds = step.needs.timeout
    # Only what is the step's own may be cleaned. The host engine gives it a folder around the checkout, and a TMPDIR.
    if is_isolated:
        folders = ["/", "/dev/shm"] if isinstance(step.needs.shm, int) else ["/"]
    else:
        folders = [f"{CHECKOUT}/.."] if "TMPDIR" in step.env else [f"{CHECKOUT}/..", "TMPDIR"]
    names = [case_of(name) for name in (test, *(rider.id for rider in riders))]
    tries, count = (json.dumps(names), len(names)) if riders else (str(count), count)
    launcher = ("python", runtest.beside(step, test, _PLUGIN), REPORTS, tries, str(seconds), *folders, "--")
    needs = replace(step.needs, timeout=count * (seconds + _SPARE_SECONDS))
    return replace(step, argv=(*launcher, *step.argv, *_NO_XDIST), needs=needs)


def read_tries(target: Target, finished: FinishedStep) -> tuple[Trial, ...]:
    """Read how each try went. There is at least one."""
    ended, results = finished.record, finished.results
    if not results.tries:
        return (read_trial(target, ended, results),)
    trials = [_read_try(target, finished, *one) for one in results.tries]
    if ended.outcome == "killed" and ended.exit_code != 1:  # The kill hit a try that left no result.
        trials.append(read_trial(target, ended, Results(finished.index)))
    return tuple(trials)


def read_shared(target: Target, riders: Sequence[Target], finished: FinishedStep) -> tuple[Trial, list[Trial | None]]:
    """Read how a test went, and each rider that ran. Raises InfraError if sharing may have changed the result."""
    ended, tries = finished.record, finished.results.tries
    if ended.outcome == "killed":
        raise InfraError(f"{ended.name}: {ended.message}")
    trial = _read_try(target, finished, *tries[0]) if tries else read_trial(target, ended, finished.results)
    if trial.whole_file and trial.signature != "timed-out":  # The whole file was collected, and not only its class.
        raise InfraError(f"{ended.name}: {trial.message}")
    ridden = [
        None if code is None else _read_try(rider, finished, code, own)
        for rider, (code, own) in zip(riders, tries[1:], strict=False)
    ]
    return trial, [None if one and one.whole_file else one for one in ridden]


def _read_try(target: Target, finished: FinishedStep, code: int | None, own: Results) -> Trial:
    return read_trial(target, replace(finished.record, exit_code=code, counts=own.counts()), own)
