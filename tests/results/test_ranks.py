"""One rank raises while the others wait. The output has the form and the words of torch 2.13 with gloo."""

import io
from itertools import permutations
from xml.sax.saxutils import escape, quoteattr

import pytest

from torchrepro.results.cases import Ending
from torchrepro.results.check_output import advice_for, error_shown, last_error, shown
from torchrepro.results.logscan import Log
from torchrepro.results.merging import merge
from torchrepro.results.run_test_log import Markers
from torchrepro.results.signature import signature
from torchrepro.triage.causes import group_by_cause

OWN = "ValueError: wrong strides"
CLOSED = "RuntimeError: [/gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:18335."
TIMED_OUT = "RuntimeError: [/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 120000ms for recv operation"
WAITS = [
    CLOSED,
    TIMED_OUT,
    "RuntimeError: [/gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:37038: Connection reset by peer.",
    "RuntimeError: [Rank 0]: Rank 1 failed to pass monitoredBarrier in 1800000 ms\n Original exception: \nclosed",
    "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
]
LAUNCHER = (
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n======\nw.py FAILED\n------\n"
    "Root Cause (first observed failure):\n[0]:\n  rank      : 0 (local_rank: 0)\n  error_file: <N/A>\n======"
)


def traceback(error, source="step()", depth=20):
    frame = f'  File "/torchrepro/check/w.py", line 3, in main\n    {source}\n'
    return f"Traceback (most recent call last):\n{frame * depth}{error}"


def torchrun(*tracebacks, label="[rank{0}]: "):
    ranks = [[line and label.format(n) + line for line in own.splitlines()] for n, own in enumerate(tracebacks)]
    return "\n".join([*(line for own in ranks for line in own), traceback(LAUNCHER)])


@pytest.mark.parametrize("label", ["[rank{0}]: ", "[default{0}]:[rank{0}]: ", "[default{0}]:", ""])
@pytest.mark.parametrize("wait", WAITS)
def test_a_check_fails_with_the_error_of_the_rank_that_raised(wait, label):
    for errors in permutations([OWN, wait, CLOSED]):
        assert last_error(torchrun(*map(traceback, errors), label=label), 1) == (OWN, OWN)


def test_what_is_shown_is_that_ranks_traceback_with_its_numbers():
    error = "main.<locals>.Off: by too much\n\nExpected 1 but got 3."
    output = torchrun(traceback(CLOSED), traceback(error, depth=1), traceback(CLOSED))
    message = shown(output, last_error(output, 1).line)
    assert message.startswith("[rank1]: Traceback")
    assert (error_shown(message), last_error(message, 1)) == (error, last_error(output, 1))


def test_two_comparisons_of_one_script_differ_under_torchrun_too():
    failures = (traceback("AssertionError: Tensor-likes are not close!", f"close({name})", 1) for name in "ab")
    assert len({last_error(torchrun(own, traceback(CLOSED)), 1).signature for own in failures}) == 2


def test_a_deadlock_keeps_its_timeout():
    assert last_error(torchrun(traceback(TIMED_OUT), traceback(CLOSED)), 1).line == TIMED_OUT


def test_spawn_gets_advice_only_if_it_has_lost_the_error():
    heading = "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 0 terminated with this error:\n"
    lost, kept = (traceback(heading + traceback(error)) for error in (CLOSED, OWN))
    assert ("each rank print" in advice_for(lost), advice_for(kept)) == (True, "")
    assert last_error(f"{traceback(OWN)}\n{lost}", 1).line == OWN


def of_rank(error, test):
    return traceback(
        f"{error}\n\nTo execute this test, run the following:\n    python test/test_x.py T.{test}", depth=2
    )


def logged(error, test):
    record = f"Caught exception: \n{of_rank(error, test)}\n exiting process 1 with exit code: 10"
    return "".join(f"[rank1]:E0101 05:59:44.050000 303 common.py:1068] {line}\n" for line in record.splitlines())


def distributed_case(folder, reported, log):
    ranks = (f"Process {n} exited with error code 10 and exception:\n{of_rank(own, 't')}\n" for n, own in reported)
    message = "RuntimeError: " + "\n".join(ranks)
    failure = f"<failure message={quoteattr(message)}>{escape(traceback(message, depth=1))}</failure>"
    (folder / "a.xml").write_text(f'<testsuite><testcase classname="T" name="t">{failure}</testcase></testsuite>')
    (case,) = merge(0, "test/test_x.py", folder, Markers(Log(io.BytesIO(log.encode()))), Ending(1)).cases.values()
    return case


@pytest.mark.parametrize("wait", WAITS)
def test_a_distributed_test_fails_with_that_error_whichever_rank_exits_first(tmp_path, wait):
    log = logged("KeyError: 1", "other") + logged(wait, "t") + logged(OWN, "t") + logged(CLOSED, "t")
    for errors in ([wait], [OWN, wait], [wait, OWN]):
        case = distributed_case(tmp_path, enumerate(errors), log)
        (cause,) = group_by_cause([case])
        assert (case.message.partition("\n")[0], signature(case), cause.message) == (OWN, OWN, OWN)


def test_a_distributed_test_takes_no_error_of_another(tmp_path):
    case = distributed_case(tmp_path, [(0, TIMED_OUT)], logged(OWN, "other") + logged(TIMED_OUT, "t"))
    assert case.message.startswith(TIMED_OUT)
