"""Store and load the answers for one job of a night.

They are in `answers/RUN-ID.json` in the state folder, and with `--push` also in the registry, under the tag
`answers-RUN-ID`. They are kept apart from the run, whose record an investigation never changes. While one lasts, it
appends the answers that change to `RUN-ID.jsonl`, since saving them all for each test would write their square.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchrepro.answers.findings import PYTORCH, Finding
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.model.record import Moment, RunId, case_key, now
from torchrepro.model.run import MAX_RECORD_BYTES, Origin, Run
from torchrepro.triage.broken_build import is_broken_build
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.state import append_line, read_lines, write_atomically
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context

FORMAT = 1
_PULL_REQUEST = re.compile(r"https?://[\w.:/-]{1,200}/pull/([0-9]{1,9})", re.ASCII)


@dataclass(frozen=True)
class Blame:
    """The one commit that a finding blames for a failing test."""

    commit: str
    subject: str  # Untrusted text.
    pull_request: int | None
    pull_request_url: str | None
    is_proved: bool
    repository: str = PYTORCH

    @property
    def verdict(self) -> Verdict:
        """What a report calls the commit, in whichever way it broke its tests."""
        return "culprit" if self.is_proved else "suspect"

    @classmethod
    def of(cls, finding: Finding) -> "Blame | None":
        """Return the commit that the finding blames, or None unless that is exactly one."""
        info = VERDICTS[finding.verdict]
        if not info.broke_test or finding.backwards or len(finding.details) != 1:
            return None
        (commit,) = finding.details
        if not FULL_ID.fullmatch(commit.sha):
            return None
        link = _PULL_REQUEST.fullmatch(commit.pull_request or "")
        number, url = (int(link[1]), link[0]) if link else (None, None)
        return cls(commit.sha, commit.subject, number, url, info.is_proved, finding.repository)


class NightAnswer(Struct, kw_only=True):
    """A finding about one failure of a night, with what the next investigation needs to go on with it."""

    finding: Finding
    since: RunId  # The first run in which the test failed in this way, and for this cause.
    found_in: RunId | None = None  # The run whose investigation came to this verdict.
    checked_in: RunId | None = None  # The bad end of the search that last did. Earlier releases had no such proof.
    why_open: str = ""  # Why the search stopped, if the finding is unfinished or unchecked.
    needs_compile: bool = False  # The search has learnt all that it can of this night without a compile.
    images: list[str] = []  # The ids of those that the next check will run on.

    @property
    def key(self) -> str:
        return case_key(self.finding.test, self.finding.variant)

    @property
    def is_proved(self) -> bool:
        """Whether a commit is proved to have broken the test, so that no other answer can be better."""
        info = VERDICTS[self.finding.verdict]
        return info.broke_test and info.is_proved and not self.finding.unfinished

    @property
    def names_cause(self) -> bool:
        """Whether it puts the failure down to commits or packages, which each night has to check again."""
        info = VERDICTS[self.finding.verdict]
        return info.is_proved or info.is_partial

    def is_unchecked(self, run: Run) -> bool:
        """Tell whether it names a cause that no search of this run has borne out."""
        return self.names_cause and self.checked_in != run.record.id

    def is_open(self, run: Run) -> bool:
        """Tell whether a search of this run could add to it."""
        return self.finding.unfinished or self.is_unchecked(run)

    @property
    def last_check(self) -> str:
        """The phrase that goes with it wherever it is unchecked."""
        how = "proved" if self.checked_in and VERDICTS[self.finding.verdict].is_proved else "found"
        return f"{how} on {day_of(self.checked_in or self.found_in or self.since)} and unchecked since"

    def finding_for(self, run: Run) -> Finding:
        """Return the finding to show with a run. If it is unchecked there, its first note says so."""
        if not self.is_unchecked(run):
            return self.finding
        note = f"This was {self.last_check}, so the failure may have another cause by now."
        return replace(self.finding, notes=[note, *self.finding.notes])


def day_of(run_id: str) -> str:
    """Return the date on which a run started."""
    return f"{run_id[:4]}-{run_id[4:6]}-{run_id[6:8]}"


class _AnswersVersion(Struct):
    format: int


class JobAnswers(Struct, kw_only=True):
    """The stored file: the answers for one run's failures."""

    format: int = FORMAT
    run: RunId
    updated: Moment
    answers: list[NightAnswer] = []


def _tag(run: Run) -> str:
    return f"answers-{run.record.id}"


def _own_file(context: Context, run: Run) -> Path:
    # An untrusted record can claim any id, so what is learnt from it must not answer for the run of that id.
    mark = "-foreign" if run.origin == Origin.UNTRUSTED else ""
    return context.home.state / "answers" / f"{run.record.id}{mark}.json"


def _read(context: Context, run: Run, file: Path, shown_as: str) -> JobAnswers | None:
    """Read a file of answers. One that is damaged or too new gives a warning, and counts as missing."""
    try:
        if file.stat().st_size > MAX_RECORD_BYTES:
            raise ValueError("it is larger than 64 MiB")
        content = file.read_bytes()
        version = msgspec.json.decode(content, type=_AnswersVersion).format
        if version <= FORMAT:
            answers = msgspec.json.decode(content, type=JobAnswers)
            if answers.run != run.record.id:
                raise ValueError("they are of another run")
            return _with_changes(answers, file.with_suffix(".jsonl"))
        problem = f"have format {version}, and this torchrepro reads up to {FORMAT}. Update torchrepro."
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        problem = f"are cut off or damaged: {first_line(str(error))}. "
        problem += f"`torchrepro investigate {run.record.id}` makes them again."
    _warn(context, f"The answers in {shown_as} {problem}")
    return None


def _with_changes(answers: JobAnswers, file: Path) -> JobAnswers:
    by_key, updated = {answer.key: answer for answer in answers.answers}, answers.updated
    for change in read_lines(file, JobAnswers, 4 * MAX_RECORD_BYTES):
        if change.updated > answers.updated:  # Else the whole file was saved since.
            by_key |= {answer.key: answer for answer in change.answers}
            updated = change.updated
    return replace(answers, updated=updated, answers=list(by_key.values()))


def _warn(context: Context, warning: str) -> None:
    context.workspace.once(warning, lambda: context.progress.warn(warning))


def _pull(context: Context, run: Run) -> JobAnswers | None:
    """Fetch the registry's answers. They are not cached on disk, since a later `investigate` pushes the tag again."""
    registry, tag = context.registry, _tag(run)
    if registry is None:
        return None

    def pull() -> JobAnswers | None:
        file = context.lease.scratch / f"{tag}.json"
        try:
            is_there = registry.pull_file(tag, file, MAX_RECORD_BYTES)
        except TorchreproError as error:
            _warn(context, f"The answers of run {run.record.id} cannot be fetched. {first_line(error.cause)}")
            return None
        return _read(context, run, file, f"{registry.repository}:{tag}") if is_there else None

    return context.workspace.once(("answers", registry.repository, tag), pull)


def load_answers(context: Context, run: Run) -> JobAnswers | None:
    """Load a run's answers from this host and the registry. A checked answer wins, then a finished, then a newer."""
    failures = run.record.counts.failed or is_broken_build(run.record)
    if run.is_missing or not failures:
        return None
    file = _own_file(context, run)
    own = _read(context, run, file, str(file))
    if own and sum(one.is_proved and not one.is_unchecked(run) for one in own.answers) >= failures:
        return own
    copies = sorted(filter(None, (own, _pull(context, run))), key=lambda copy: copy.updated, reverse=True)
    if not copies:
        return None
    best: dict[str, NightAnswer] = {}
    for answer in (answer for copy in copies for answer in copy.answers):
        newer = best.get(answer.key)
        if newer is None or _rank(answer, run) > _rank(newer, run):
            best[answer.key] = answer
    return JobAnswers(run=run.record.id, updated=copies[0].updated, answers=list(best.values()))


def _rank(answer: NightAnswer, run: Run) -> tuple[bool, bool]:
    return answer.checked_in == run.record.id, not answer.finding.unfinished


def _to_write(context: Context, run: Run, answers: JobAnswers) -> tuple[Path, bytes]:
    """Choose the file for these answers, and encode them. A share of an investigation writes only its own."""
    file, share = _own_file(context, run), context.workspace.share
    if share and share.folder:
        own = [answer for answer in answers.answers if answer.finding.test in share.tests]
        file, answers = share.folder / file.name, replace(answers, answers=own)
    return file, msgspec.json.encode(answers)


def gather_answers(context: Context, run: Run, shares: Iterable[Path]) -> None:
    """Take what the shares of an investigation have found into the run's own answers."""
    own = _own_file(context, run)
    files = (own, *(folder / own.name for folder in shares))
    copies = list(filter(None, (_read(context, run, file, str(file)) for file in files)))
    if copies:
        by_key = {answer.key: answer for copy in copies for answer in copy.answers}
        save_answers(context, run, JobAnswers(run=run.record.id, updated=now(), answers=list(by_key.values())))


def save_answers(context: Context, run: Run, answers: JobAnswers) -> None:
    file, content = _to_write(context, run, answers)
    write_atomically(file, msgspec.json.format(content) + b"\n")
    file.with_suffix(".jsonl").unlink(missing_ok=True)


def add_answers(context: Context, run: Run, changed: JobAnswers) -> None:
    """Store some answers in place of those that `save_answers` stored for the same tests."""
    file, content = _to_write(context, run, changed)
    append_line(file.with_suffix(".jsonl"), content)


def check_pushable(context: Context, run: Run) -> None:
    """Refuse at once if the run's answers could not be pushed, and not after hours of searching."""
    context.registry_to_push_to()
    if run.provenance.foreign:
        raise UsageError(
            f"Run {run.record.id} came from a folder, zip or artifact, so its answers cannot be pushed.",
            "Name the run by its id or its commit, or leave out --push.",
        )


def push_answers(context: Context, run: Run) -> None:
    """Push the answers that were last saved on this host."""
    registry = context.registry_to_push_to()
    registry.push_file(_own_file(context, run), _tag(run))
