"""Find the error beneath the exceptions that wrap it, however they are nested.

A wrapper is known by its form, and not by its name:

- It quotes a traceback, as those of multiprocessing, torchrun, data loaders, distributed tests and TorchScript do.
- Its message is another exception's class and message, as those of torch.compile are.
- It quotes a compiler's output.
- It only points to a traceback that came before it, as an operator test's does.

Among the errors of several ranks, one that only says that a peer has gone, or has not come, gives way to any other.
"""

import re

from torchrepro.results.subtests import split_subtest

# Stored messages hold this, so it must not change.
_RAISED_AS = "\n\nIt was raised as:\n"
_MAX_READ = 2**17
_MAX_ERROR = 1000

_NAME = r"(?:[\w<>]+\.)*[A-Z]\w*[a-z]\w*"
_TRACEBACK = re.compile(
    r"^( *)(?:Original |traceback : )?Traceback(?: (?:of .* )?\(most recent call last\):)?$", re.MULTILINE
)
# What may stand between an exception's class and the error that it holds.
_HOLDS_ANOTHER = re.compile(
    rf"{_NAME}: (?:"
    r"(?=(?:\w+\.)*\w*(?:Error|Exception)(?::|$))"
    rf"|.* raised:\n(?={_NAME}(?::|$))"
    rf"|.*: got (?=(?P<repr>{_NAME})\()"
    r")",
    re.MULTILINE,
)
_KEY_ERROR = re.compile(r"KeyError: (['\"].*)")  # It shows the `repr` of its message.
_FAKE_CALL = re.compile(r"(?<=: )Failed running call_\w+ .*:\n")  # Older Dynamo drops the class of the error.
_COMPILER = re.compile(r"(?:\w+\.)*\w*(?:Compil\w*Error|ChildFailedError)|.*Error building extension")
# In the output of a C++ compiler, of Triton, and of torchrun.
_COMPLAINT = re.compile(r"\berror: (.+)|^ *\^\n(\w+\(.*)|^Root Cause[^=]*?(Signal \d+ \(SIG\w+\))", re.MULTILINE)
# In the words of gloo, of the store and of NCCL. If no rank says more, a wait is the error: it may be a deadlock.
_PEER_GONE = r".*(?:Connection (?:closed|reset) by peer|Connection was likely closed)"
_WAITED = re.compile(
    r".*(?:monitoredBarrier|Timed out waiting \d+ms for|Dist(?:Network|Store)Error|collective operation timeout"
    r"|NCCL communicator was aborted|NCCL error.*remote process exited)"
)
_RANKS = r"RuntimeError: (?:Process \d+ exited with error code|Thread \d+ exited with|Exception in worker process)"
_POINTER = re.compile(
    r"(?:\w+\.)*(?:Exception: Caused by |ChildFailedError(?!: Signal)|CalledProcessError: )"
    rf"|{_PEER_GONE}"
)
# What follows an error, and says nothing of which error it is.
_AFTERWORD = re.compile(
    r"^ *(?:To execute this test|from user code:|Set TORCH|You can suppress this|While executing |Exception raised from"
    r"|C\+\+ CapturedTraceback|During handling of|The above exception was|(?:Process|Thread) \d+ exited with"
    r'|target: |File "|"""|={5}|-{5})',
    re.MULTILINE,
)
_EXCEPTION = re.compile(r"^(?:E +)?(?=(?:\w+\.)*\w*(?:Error|Exception)(?::|$))", re.MULTILINE)
_SOURCE = re.compile(r'^ +File ".*\n +(?!File ")(\S.*)', re.MULTILINE)


def error_beneath(message: str, details: str = "") -> str:
    """Return the class and the message of the innermost error. `details` is the traceback that holds it."""
    error, was_unwrapped, _ = split_subtest(message[:_MAX_READ])[1].partition(_RAISED_AS)
    if was_unwrapped:
        return error
    # Dynamo adds the user's frames to a message, after those that raised it.
    error = _unwrapped(error, details.rpartition(error.strip().partition("\n")[0] or "\0")[0])
    if _is_wrapper(error):  # The message is cut short, or only points to its cause.
        error = _last_error(_with_headings(details[-_MAX_READ:])) or error
    # It is cut between words, since half of a secret would not be masked.
    return error if len(error) <= _MAX_ERROR else error[:_MAX_ERROR].rsplit(maxsplit=1)[0]


def is_told(message: str, details: str = "") -> bool:
    """Tell whether this much of a failure says which error it was. An older record may have kept only a wrapper."""
    error = error_beneath(message, details)
    lacks_its_frames = " " not in error and not split_subtest(message)[1].lstrip().startswith(error)
    return not (lacks_its_frames or error.startswith("Exception: Caused by ") or _TRACEBACK.search(error))


def points_to_a_rank(error: str) -> bool:
    """Tell whether an error's first line says no more than that some other process has failed, or has not come."""
    return bool(_WAITED.match(error) or re.match(rf"{_PEER_GONE}|{_RANKS}", error))


def is_from_a_peer(traceback: str) -> bool:
    """Tell whether a traceback has only the errors that a rank gets when another one fails."""
    return any(map(points_to_a_rank, [error] if (error := _last_error(traceback)) else traceback.splitlines()))


def outermost(message: str) -> str:
    """Return the message as it was raised."""
    return message.partition(_RAISED_AS)[2] or message


def error_first(message: str, details: str) -> str:
    """Put the error beneath in front of a wrapper's message, so that whatever shows or keeps its start has that."""
    error, (subtest, raised) = error_beneath(message, details), split_subtest(message)
    is_first = raised.lstrip().startswith(error.partition("\n")[0])
    return message if is_first or not error else f"{subtest}{error}{_RAISED_AS}{raised}"


def raised_as(traceback: str, message: str) -> str:
    """Put the error of a traceback from elsewhere in front of a message that lacks it."""
    error = error_beneath(traceback)
    return f"{error}{_RAISED_AS}{outermost(message)}"


def _is_wrapper(error: str) -> bool:
    return bool(_POINTER.match(error) or _TRACEBACK.search(error))


def _with_headings(details: str) -> str:
    """Give a traceback's heading to the exceptions that have none: pytest's, and one whose start is cut off."""
    start = found.start() if (found := _TRACEBACK.search(details)) else len(details)
    headed = _EXCEPTION.sub("Traceback (most recent call last):\n", details[:start])
    return re.sub(r"(?m)^E(?: +|$)", "", headed) + details[start:]


def _last_error(text: str) -> str:
    """Find the error of the last traceback that names one. A wrapper comes before the traceback that it quotes."""
    end, second_best = len(text), ""
    for start in reversed(list(_TRACEBACK.finditer(text))):
        part, end = text[start.end() : end], start.start()
        raised = re.search(rf"^{start[1]}({_NAME}(?::.*)?)$", part, re.MULTILINE)
        if raised is None:  # It is cut off, and the earlier ones are only its wrappers.
            break
        error = _unwrapped(part[raised.start(1) :], part[: raised.start()], is_quoted=True)
        if _WAITED.match(error) or error.endswith(":"):  # The second only introduces a traceback that was of no use.
            second_best = second_best or error
        elif not _is_wrapper(error):
            return error
    return second_best


def _unescaped(text: str) -> str:
    """Undo `repr`, as far as lines and quotes go."""
    text = text[1:].removesuffix(text[0]) if text.startswith(("'", '"')) else text
    return text.replace("\\n", "\n").replace("\\'", "'")


def _unwrapped(message: str, frames: str, is_quoted: bool = False) -> str:
    """Take off the wrappers that hold the error in their own message."""
    error = message.strip()
    if (key := _KEY_ERROR.match(error)) and "\\n" in key[1]:
        error = f"KeyError: {_unescaped(key[1])}"
    if _TRACEBACK.search(error):
        return _last_error(error) or error
    while found := _HOLDS_ANOTHER.match(error):
        error, is_quoted = error[found.end() :], True
        if found["repr"]:
            text = error.partition("\n")[0].removeprefix(found["repr"])[1:-1]
            error = f"{found['repr']}: {_unescaped(text)}"
    first, _, rest = _FAKE_CALL.sub("", error, 1).partition("\n")
    first = first.rstrip()
    if _COMPILER.match(first) and (complaint := _COMPLAINT.search(rest)):
        return f"{first.partition(':')[0]}: {complaint[complaint.lastindex or 0]}"
    rest = _AFTERWORD.split(rest, 1)[0].rstrip()
    if first.endswith(":") and rest:  # NumPy, TorchScript and others say what is wrong on the next line.
        return f"{first} {rest.lstrip()}"
    if not rest and re.fullmatch(rf"{_NAME}:?", first):
        # Only the line that raised it tells one of the compiler's bare asserts from another.
        sources = _SOURCE.findall(frames) if is_quoted else []
        return f"{first.rstrip(':')} at {sources[-1]}" if sources else first.rstrip(":")
    return f"{first}\n{rest}".rstrip()
