"""Store and load the answers for one job of a night.

They are in `answers/RUN-ID.json` in the state folder, and with `--push` also in the registry, under the tag
`answers-RUN-ID`. They are kept apart from the run, whose record an investigation never changes.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.model.record import Moment, RunId, case_key
from torchrepro.model.run import MAX_RECORD_BYTES, Origin, Run
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.state import write_atomically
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
        return cls(commit.sha, commit.subject, number, url, info.is_proved)


class NightAnswer(Struct, kw_only=True):
    """A finding about one failure of a night, with what the next investigation needs to go on with it."""

    finding: Finding
    since: RunId  # The first run in which the test failed in this way. It is the bad end of the search.
    found_in: RunId | None = None  # The run whose investigation came to this verdict.
    why_open: str = ""  # Why the search stopped, if the finding is unfinished.
    needs_compile: bool = False  # The finding has all that can be learnt without a compile.

    @property
    def key(self) -> str:
        return case_key(self.finding.test, self.finding.variant)

    @property
    def is_proved(self) -> bool:
        """Whether a commit is proved to have broken the test, so that no other answer can be better."""
        info = VERDICTS[self.finding.verdict]
        return info.broke_test and info.is_proved and not self.finding.unfinished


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
            return answers
        problem = f"have format {version}, and this torchrepro reads up to {FORMAT}. Update torchrepro."
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        problem = f"are cut off or damaged: {first_line(str(error))}. "
        problem += f"`torchrepro investigate {run.record.id}` makes them again."
    _warn(context, f"The answers in {shown_as} {problem}")
    return None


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
            context.prepare_engine()
            is_there = registry.pull_file(tag, file, MAX_RECORD_BYTES)
        except TorchreproError as error:
            _warn(context, f"The answers of run {run.record.id} cannot be fetched. {first_line(error.cause)}")
            return None
        return _read(context, run, file, f"{registry.repository}:{tag}") if is_there else None

    return context.workspace.once(("answers", registry.repository, tag), pull)


def load_answers(context: Context, run: Run) -> JobAnswers | None:
    """Load a run's answers from this host and the registry. A finished answer wins, and then the newer one."""
    if run.is_missing or not run.record.counts.failed:
        return None
    file = _own_file(context, run)
    own = _read(context, run, file, str(file))
    if own and sum(answer.is_proved for answer in own.answers) >= run.record.counts.failed:
        return own
    copies = sorted(filter(None, (own, _pull(context, run))), key=lambda copy: copy.updated, reverse=True)
    if not copies:
        return None
    best: dict[str, NightAnswer] = {}
    for answer in (answer for copy in copies for answer in copy.answers):
        newer = best.get(answer.key)
        if newer is None or (newer.finding.unfinished and not answer.finding.unfinished):
            best[answer.key] = answer
    return JobAnswers(run=run.record.id, updated=copies[0].updated, answers=list(best.values()))


def save_answers(context: Context, run: Run, answers: JobAnswers) -> None:
    write_atomically(_own_file(context, run), msgspec.json.format(msgspec.json.encode(answers)) + b"\n")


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
    context.prepare_engine()
    registry.push_file(_own_file(context, run), _tag(run))
