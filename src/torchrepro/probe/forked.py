"""Try one test several times on one import of its file, which is most of what a try costs."""

import sys

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.model.plan import CHECKOUT, REPORTS, Step
from torchrepro.probe.trials import Target, Trial, Trials, read_trial
from torchrepro.results.cases import Results
from torchrepro.upstream import runtest

_PLUGIN = "torchrepro_forks.py"
_SCRIPTS = (_PLUGIN, "torchrepro_snapshot.py")
_NO_XDIST = ("-p", "no:xdist")  # With it, pytest-rerunfailures starts a thread to wait for workers.
_SPARE_SECONDS = 60  # For each try, to put the files back.


def forked_trials(trials: Trials, target: Target, times: int) -> list[Trial]:
    """At least one trial, and at most `times`, from one step. The tries share all that is random in an import.

    There is one where a fork would not be like a new process. A hang or a kill ends the batch, and so does a try
    that changes a file which cannot be put back.
    """
    is_isolated = trials.recorder.record.host.isolated
    if times == 1 or target.step.external or not (is_isolated or sys.platform == "linux"):
        return [trials.alone(target)]
    trials.recorder.pin({name: (SCRIPTS / name).read_bytes() for name in _SCRIPTS})
    ended, results = trials.run(_forking(trials.step_alone(target), target.id, times, is_isolated), None)
    if not results.tries:
        return [read_trial(target, ended, results)]
    found = [
        read_trial(target, replace(ended, exit_code=code, counts=own.counts()), own) for code, own in results.tries
    ]
    if ended.outcome == "killed" and ended.exit_code != 1:  # In a try that left no result.
        found.append(read_trial(target, ended, Results(results.step)))
    return found


def _forking(alone: Step, test: str, times: int, is_isolated: bool) -> Step:
    step = runtest.with_plugin(alone, test, *_SCRIPTS)
    seconds = step.needs.timeout
    # Only what is the step's own may be cleaned. The host engine gives it a folder around the checkout, and a TMPDIR.
    if is_isolated:
        folders = ["/", "/dev/shm"] if isinstance(step.needs.shm, int) else ["/"]
    else:
        folders = [f"{CHECKOUT}/.."] if "TMPDIR" in step.env else [f"{CHECKOUT}/..", "TMPDIR"]
    launcher = ("python", runtest.beside(step, test, _PLUGIN), REPORTS, str(times), str(seconds), *folders, "--")
    needs = replace(step.needs, timeout=times * (seconds + _SPARE_SECONDS))
    return replace(step, argv=(*launcher, *step.argv, *_NO_XDIST), needs=needs)
