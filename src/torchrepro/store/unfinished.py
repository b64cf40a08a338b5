"""Mark a nox call as unfinished, so that the runs which it made before it was stopped do not pass for all of it.

Records name the jobs that their call has planned. A session with a body of its own plans nothing ahead, so a call with
one keeps a mark here until those sessions have ended, in that call or in one that resumes it.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from torchrepro.model.listing import Listing
from torchrepro.model.order import ids_in, places
from torchrepro.model.run import Run
from torchrepro.util.cache import read_json
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.state import Home, write_atomically

_Process = tuple[int, float]  # Its id, which alone could be used again, and when it started.


class _Mark(msgspec.Struct):
    process: _Process  # The call's own sessions may read its runs, and so may the programs that they start.
    sessions: list[str]  # Those that have not ended.


def _folder(home: Home) -> Path:
    return home.state / "unfinished"


def _us_and_our_parents() -> list[_Process]:
    import psutil

    us = psutil.Process()
    found = [(us.pid, us.create_time())]
    with suppress(psutil.Error):
        found += [(parent.pid, parent.create_time()) for parent in us.parents()]
    return found


def mark_unfinished(home: Home, call: str, sessions: Iterable[str]) -> None:
    with suppress(OSError):  # The command itself will meet that fault, and name it.
        write_atomically(_folder(home) / call, msgspec.json.encode(_Mark(_us_and_our_parents()[0], sorted(sessions))))


def mark_finished(home: Home, calls: Iterable[str], ended: Collection[str]) -> None:
    """Remove the mark of each of these calls that was waiting only for the sessions in `ended`."""
    for call in set(calls).intersection(ids_in(_folder(home))):
        mark = read_json(_folder(home) / call, _Mark)
        if mark and all(session in ended for session in mark.sessions):
            (_folder(home) / call).unlink(missing_ok=True)


def refuse_unfinished(home: Home, jobs: Sequence[Run], newest: Listing | None = None) -> None:
    """Raise InfraError if these jobs all passed, and the call that made the last of them has not reached its end.

    For `last`, give this host's `newest` run. Its call counts too, and so does any later call.
    """
    marked = ids_in(_folder(home))
    if not (marked and jobs and all(job.record.conclusion == Conclusion.SUCCESS for job in jobs)):
        return
    place = places(home)
    calls = {max(jobs, key=lambda job: place(job.record.id)).record.call}
    if newest:
        calls |= {newest.call, *(call for call in marked if place(call) > place(newest.id))}
    for call in (call for call in marked if call in calls):
        mark = read_json(_folder(home) / call, _Mark)
        if mark is None or mark.process not in _us_and_our_parents():
            sessions = f" of {', '.join(mark.sessions)}" if mark else ""
            raise InfraError(
                f"The nox call {call} has not reached the end{sessions}, so some of its tests may not have run.",
                "Wait for it or run it again, or name one run by its id: `torchrepro runs` lists them.",
            )
