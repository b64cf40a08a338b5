"""The error beneath a wrapper is what counts, and what is shown. The wrappers have PyTorch's own words."""

from functools import reduce
from itertools import product
from textwrap import indent
from xml.sax.saxutils import escape, quoteattr

import pytest

from torchrepro.model.record import Case
from torchrepro.results.check_output import last_error
from torchrepro.results.junit import MAX_MESSAGE, read_cases
from torchrepro.results.signature import headline, same_failure, signature, tells_its_error

ONE, OTHER = "RuntimeError: no kernel for add", "ValueError: wrong strides"
ADVICE = "\n\nSet TORCHDYNAMO_VERBOSE=1 for the internal stack trace\n\nTo execute this test, run the following"
CAUSE = "\n\nThe above exception was the direct cause of the following exception:\n\n"
SAMPLE = "Exception: Caused by sample input at index 3: SampleInput(input=Tensor[size=(5,)])"
NEWLINE = "\n"
CALL = "call_function <built-in method mm of type object at 0x7f00>(*(FakeTensor(..., size=(2, 3)),), **{})"


def traceback(error, source="f()", depth=2):
    return "Traceback (most recent call last):\n" + f'  File "/x/a.py", line 3, in f\n    {source}\n' * depth + error


def torchrun(message):
    ranks = "[1]:\n  rank      : 1 (local_rank: 1)\n  traceback : Signal 15 (SIGTERM) received by PID 8"
    root = f"Root Cause (first observed failure):\n[0]:\n  error_file: <N/A>\n  traceback : {message}"
    name = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
    return f"{name}: \n{'=' * 60}\na.py FAILED\n{'-' * 60}\nFailures:\n{ranks}\n{'-' * 60}\n{root}\n{'=' * 60}"


WRAPPERS = {
    "backend": lambda error: f"torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\n{error}{ADVICE}",
    "inductor": lambda error: f"torch._inductor.exc.InductorError: {error}{ADVICE}",
    "lowering": lambda error: f"LoweringException: {error}\n  target: aten.add.Tensor\n  args[0]: TensorBox(3)",
    "dynamo": lambda error: f"torch._dynamo.exc.InternalTorchDynamoError: {error}\n\nfrom user code:\n   File 1",
    "worker": lambda error: f"SubprocException: An exception occurred in a subprocess:\n\n{traceback(error)}",
    "spawn": lambda error: (
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with the following error:\n"
        + traceback(error)
    ),
    "loader": lambda error: f"KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {traceback(error)}",
    "key": lambda error: f"KeyError: {f'Caught KeyError in pin memory thread.{NEWLINE}Original {traceback(error)}'!r}",
    "ranks": lambda error: (
        "RuntimeError: "
        + "".join(
            f"Process {rank} exited with error code 10 and exception:\n{traceback(own, depth=60)}\n\n"
            for rank, own in enumerate([error, "RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:80"])
        )
    ),
    "operator": lambda error: (
        f"RuntimeError: Thread 0 exited with exception:\n{traceback(error)}{CAUSE}" + traceback(SAMPLE)
    ),
    "script": lambda error: (
        "RuntimeError: The following operation failed in the TorchScript interpreter.\n"
        f'Traceback of TorchScript (most recent call last):\n  File "a.py", line 3, in f\ndef f(x):\n'
        f"    return x\n    ~~~~ <--- HERE\n{error}\n"
    ),
    "torchrun": lambda error: torchrun(indent(traceback(error), "  ").lstrip()),
}


def recorded(folder, message, details=None):
    """The case that a record gets from a report."""
    failure = f"<failure message={quoteattr(message)}>{escape(details or traceback(message))}</failure>"
    (folder / "a.xml").write_text(f'<testsuite><testcase classname="T" name="t">{failure}</testcase></testsuite>')
    (case,) = read_cases(folder / "a.xml", "test/test_x.py")
    return Case(case.id, "failed", ("failed",), 0, message=case.message)


def of_earlier_release(message, details=""):
    return Case("t", "failed", ("failed",), 0, message=message[:MAX_MESSAGE], details=details[-6000:])


NESTED = [
    *((name,) for name in WRAPPERS),
    *product(("backend", "inductor"), ("lowering", "worker")),
    *product(("spawn", "ranks", "loader"), ("backend", "script", "loader", "operator")),
    ("ranks", "backend", "lowering"),
]


@pytest.mark.parametrize("names", NESTED, ids=" ".join)
def test_the_error_beneath_decides_and_is_shown(tmp_path, names):
    texts = [reduce(lambda error, name: WRAPPERS[name](error), names[::-1], inner) for inner in (ONE, OTHER)]
    one, other = (recorded(tmp_path, text) for text in texts)
    assert (one.message.partition("\n")[0], headline(other.message), signature(one)) == (ONE, OTHER, ONE)
    assert not same_failure(one, other)
    assert [last_error(traceback(text), 1) for text in texts] == [(ONE, ONE), (OTHER, OTHER)]
    assert same_failure(of_earlier_release(texts[0], traceback(texts[0])), one)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            f"TorchRuntimeError: Dynamo failed to run FX node with fake tensors: {CALL}: got IndexError('no dim')",
            "IndexError: no dim",
        ),
        (
            f"TorchRuntimeError: Failed running {CALL}:\nno such dim\n\nfrom user code:",
            "TorchRuntimeError: no such dim",
        ),
        (
            f"InductorError: CppCompileError: C++ compile error\n\nCommand:\ng++ {'-Ix ' * 900}\n\nOutput:\n"
            "/tmp/c.cpp: In function 'f':\n/tmp/c.cpp:12:5: error: 'tmp' was not declared\n",
            "CppCompileError: 'tmp' was not declared",
        ),
        (
            "triton.compiler.errors.CompilationError: at 2:4:\ndef f(x):\n    y\n    ^\nNameError('y is not defined')",
            "triton.compiler.errors.CompilationError: NameError('y is not defined')",
        ),
        ("AssertionError: \nArrays are not equal\n\nMismatched elements: 1", "AssertionError: Arrays are not equal"),
        (WRAPPERS["backend"]("AssertionError: "), "AssertionError at assert x.is_dense()"),
        ("AssertionError: ValueError not raised", "AssertionError: ValueError not raised"),
        ("AssertionError", "AssertionError"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_that_is_not_on_the_first_line_is_found(tmp_path, message, shown):
    details = traceback(message, "assert x.is_dense()")
    assert headline(recorded(tmp_path, message, details).message) == shown
    assert shown.startswith(last_error(details, 1).line)


def test_a_wrapper_that_only_points_back_is_read_from_the_traceback(tmp_path):
    details = traceback(WRAPPERS["backend"](ONE)) + CAUSE + traceback(SAMPLE)
    for kept in (details, details[60:]):
        assert headline(recorded(tmp_path, SAMPLE, kept).message) == ONE
    assert same_failure(of_earlier_release(SAMPLE), recorded(tmp_path, SAMPLE, details))
    assert not tells_its_error(of_earlier_release(SAMPLE))

    ranks = [
        indent(traceback(error), f"[rank{n}]: ") for n, error in enumerate([ONE, "Error: Connection closed by peer"])
    ]
    output = "\n".join([*ranks, traceback(torchrun("To enable traceback see: https://example.invalid"))])
    assert last_error(output, 1).line == ONE
    crashed = traceback(torchrun("Signal 11 (SIGSEGV) received by PID 7"))
    assert last_error(crashed, 1).line.endswith("Signal 11 (SIGSEGV)")


def test_a_message_that_an_earlier_release_cut_before_its_error_is_no_other_failure(tmp_path):
    text = WRAPPERS["ranks"](ONE)
    assert same_failure(of_earlier_release(text), recorded(tmp_path, text))
    assert not same_failure(of_earlier_release(text), recorded(tmp_path, OTHER))
