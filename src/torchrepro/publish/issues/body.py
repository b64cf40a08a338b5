"""Write and read the text of a culprit's issue.

Its first line is an HTML comment that holds the whole state, as compressed JSON in base64. The rest is made from that,
so any runner can carry on with the issue, and whatever a person writes in the body is lost after the next night.
"""

import base64
import hashlib
import re
import zlib
from collections.abc import Iterator
from datetime import date
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from torchrepro.model.record import BUILD, CommitId, RunId
from torchrepro.report.markdown import bullets, code_block, code_span
from torchrepro.util.text import first_line
from torchrepro.util.units import plural

FORMAT = 1
MAX_NAMED = 20
_LIMIT = 65_536  # GitHub's, in characters.
_MAX_STATE = 2**22
_MARK = re.compile(r"^<!-- torchrepro culprit ([0-9a-f]{40}) format ([0-9]{1,5}) (\S*) -->", re.MULTILINE)
_PULL_REQUEST = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+/pull/([0-9]+))", re.ASCII)
_WORKFLOW_RUN = re.compile(r"https://[\w.:/-]{1,200}/actions/runs/[0-9]+", re.ASCII)
# A title cannot hold code, so what could mention or link is left out.
_NOT_IN_A_TITLE = re.compile(r"\(#\d+\)|\S*(?:://|www\.)\S*|(?<=GH)-|[@#]", re.IGNORECASE)


class TrackedJob(Struct, frozen=True, kw_only=True):
    """What the culprit broke in one category of one platform."""

    run: RunId  # The last run that changed what is known about these tests.
    sha: CommitId
    url: str = ""
    failing: frozenset[Annotated[str, Meta(max_length=16)]]  # The `mark_of` each test that has not passed since.
    filters: dict[str, str] = {}  # For the mark of a file that failed as a whole under -k: the mark of that -k.
    is_cut: bool = False  # More failed than an issue can track, so it is never closed automatically.
    named: tuple[str, ...]  # The tests that the text lists.
    message: str = ""
    commands: tuple[str, ...] = ()
    proved: dict[str, date] = {}  # For the mark of a named test: its last proof. Earlier releases had none.
    cleared: frozenset[str] = frozenset()  # The marks of the tests that were found to have another cause.
    is_dropped: bool = False  # Upstream's history was rewritten, and the run lacks the commit.

    @property
    def is_build(self) -> bool:
        return self.named == (BUILD,)

    @property
    def is_failing(self) -> bool:
        return bool(self.failing) or self.is_cut


class TrackedCulprit(Struct, frozen=True, kw_only=True):
    """The whole state of an issue."""

    commit: CommitId
    subject: str
    pull_request: str | None
    jobs: dict[str, TrackedJob]
    where: Literal["", " in PyTorch", " in your project"] = ""  # Names the repository, where there is a choice.
    further: tuple[str, ...] = ()  # On the commits that belong to this one.

    @property
    def is_failing(self) -> bool:
        return any(job.is_failing for job in self.jobs.values())


def mark_of(test: str) -> str:
    """Hash a test's key to eight characters. Thousands of these fit in an issue, where the keys would not."""
    return base64.b64encode(hashlib.sha256(test.encode()).digest()[:6]).decode()


def commit_in(body: str | None) -> str | None:
    """Return the culprit that an issue is about, or None if the issue is not one of ours."""
    found = _MARK.search(body or "")
    return found[1] if found else None


def read_body(body: str | None) -> TrackedCulprit | None:
    """Read an issue's state. It is None if it is damaged, or from a newer torchrepro."""
    found = _MARK.search(body or "")
    if not found or int(found[2]) > FORMAT:
        return None
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(found[3]), _MAX_STATE)
        culprit = msgspec.json.decode(packed, type=TrackedCulprit)
    except (ValueError, zlib.error):
        return None
    return culprit if culprit.commit == found[1] else None


def title_of(culprit: TrackedCulprit) -> str:
    subject = " ".join(_NOT_IN_A_TITLE.sub(" ", first_line(culprit.subject, 150)).split())
    what = "The build fails" if any(job.is_build for job in culprit.jobs.values()) else "Tests fail"
    return f"{what} since {culprit.commit[:12]}{culprit.where}: {subject}"


def body_of(culprit: TrackedCulprit) -> str:
    """Write an issue's text. To fit GitHub's limit it names fewer tests, and then tracks fewer."""
    for named, tracked in ((MAX_NAMED, 2000), (3, 2000), (3, 500), (0, 50)):
        jobs = {name: _cut(job, named, tracked) for name, job in sorted(culprit.jobs.items())}
        body = "\n\n".join(_blocks(replace(culprit, jobs=jobs)))
        if len(body) <= _LIMIT:
            break
    return body


def _cut(job: TrackedJob, named: int, tracked: int) -> TrackedJob:
    """Keep `named` tests by name, and the marks of `tracked` failing ones, those with a name first."""
    shown = {mark_of(test) for test in job.named[:named]}
    failing = frozenset(sorted(job.failing, key=lambda mark: (mark not in shown, mark))[:tracked])
    job = replace(job, named=job.named[:named], failing=failing, is_cut=job.is_cut or failing != job.failing)
    job = replace(job, filters={mark: keyword for mark, keyword in job.filters.items() if mark in failing})
    job = replace(job, proved={mark: day for mark, day in job.proved.items() if mark in shown})
    job = replace(job, cleared=frozenset(sorted(job.cleared, key=lambda mark: (mark not in shown, mark))[:MAX_NAMED]))
    return job if named else replace(job, message="", commands=())


def _blocks(culprit: TrackedCulprit) -> Iterator[str]:
    state = base64.b64encode(zlib.compress(msgspec.json.encode(culprit, order="deterministic"))).decode()
    yield f"<!-- torchrepro culprit {culprit.commit} format {FORMAT} {state} -->"
    yield f"The culprit is `{culprit.commit}`{culprit.where}, {code_span(culprit.subject)}."
    yield from (code_span(line, 400) for line in culprit.further)
    if link := _PULL_REQUEST.fullmatch(culprit.pull_request or ""):
        # Through this host, GitHub leaves no trace of the link on the pull request.
        yield f"It came with [pull request {link[2]}](https://redirect.github.com/{link[1]})."
    elif culprit.pull_request:
        yield f"It came with {code_span(culprit.pull_request)}."
    for name, job in culprit.jobs.items():
        yield from _job_blocks(name, job)
    yield "torchrepro writes this text again after each night, and closes the issue when all of this passes."


def _job_blocks(name: str, job: TrackedJob) -> Iterator[str]:
    yield f"### {code_span(name)}"
    run = f"[`{job.run}`]({job.url})" if _WORKFLOW_RUN.fullmatch(job.url) else f"`{job.run}`"
    if job.is_dropped:
        yield f"Upstream's history was rewritten, and run {run}, at `{job.sha[:12]}`, does not have this commit."
        return
    if job.cleared and not job.is_failing:
        status = "No failure was left to this commit"
    elif job.is_build:
        status = "It failed" if job.is_failing else "It built again"
    elif job.is_failing:
        count = plural(len(job.failing), "test")
        status = f"Over {count} had not passed again" if job.is_cut else f"{count} had not passed again"
    else:
        status = "The tests passed again"
    yield f"{status} in run {run}, at `{job.sha[:12]}`."
    if job.is_cut:
        yield "That is more than an issue can keep track of, so it has to be closed by hand."
    items = [f"{code_span(test, 500)} {_state_of(mark_of(test), job)}" for test in job.named]
    unnamed = job.failing - {mark_of(test) for test in job.named}
    if (items or unnamed) and not job.is_build:
        yield bullets(items, len(items), total=len(items) + len(unnamed))
    elif job.is_failing and job.is_build:
        yield f"The build {_state_of(mark_of(BUILD), job)}."
    if job.is_failing and job.message:
        yield code_block(job.message)
    if job.is_failing and job.commands:
        yield "To see it:"
        yield code_block("\n".join(job.commands))


def _state_of(mark: str, job: TrackedJob) -> str:
    """Say how a named test stands. It stays true on a night with no check, which so need not touch the issue."""
    if mark not in job.failing:
        return "fails for another reason" if mark in job.cleared else "passes again"
    if day := job.proved.get(mark):
        return f"was proved on {day} and is unchecked since"
    return "is unchecked since an earlier torchrepro named this commit"
