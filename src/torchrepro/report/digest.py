"""Work out what every report leads with: the commits that broke tests, and then the failures that are still open.

An open failure is one that is new or has an answer, is not listed as known, and has no proved culprit. So on a night
that nobody has investigated, every new failure is open. An answer that has not been checked against the night is
shown apart, with the night on which it was, and never counts as a culprit.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import Blame, NightAnswer, day_of, load_answers
from torchrepro.answers.streaks import streaks_of
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.model.record import BUILD, Case, case_key
from torchrepro.model.run import Origin, Run
from torchrepro.report import wording
from torchrepro.results.build_failure import error_line
from torchrepro.results.signature import headline
from torchrepro.triage.broken_build import failure_of, is_broken_build, toolchain_of
from torchrepro.triage.known_failures import entry_for, load_known
from torchrepro.triage.result import Triage
from torchrepro.util.errors import TorchreproError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import advice

_TESTS_IN_A_COMMAND = 10


@dataclass(frozen=True)
class BrokenTest:
    """A test that failed in `run`, and whose answer blames a commit."""

    run: Run
    answer: NightAnswer

    @property
    def finding(self) -> Finding:
        return self.answer.finding

    @property
    def began_tonight(self) -> bool:
        return self.answer.since == self.run.record.id

    @property
    def remarks(self) -> list[str]:
        """The short phrases that go beside its name. They hold no untrusted text."""
        since, remarks = self.answer.since, []
        if not self.began_tonight:
            remarks.append(f"failing since {day_of(since)}")
        if self.answer.is_unchecked(self.run):
            remarks.append(self.answer.last_check)
        if remark := VERDICTS[self.finding.verdict].remark:
            remarks.append(remark)
        return remarks


@dataclass(frozen=True)
class BlamedCommit:
    """A culprit or a suspect, with the tests that it broke."""

    blame: Blame
    tests: list[BrokenTest]
    command: str = ""  # Runs the first of the tests again.

    @property
    def is_checked(self) -> bool:
        """Whether this night's own runs bear it out. That holds for all of its tests or for none."""
        return not self.tests[0].answer.is_unchecked(self.tests[0].run)

    @property
    def label(self) -> str:
        return self.blame.verdict.capitalize() if self.is_checked else f"Unchecked {self.blame.verdict}"

    @property
    def where(self) -> str:
        """The words that follow the label, to name the repository."""
        repository = wording.repository_of(self.tests[0].finding)
        return f" in {repository}" if repository else ""

    @property
    def further(self) -> list[str]:
        """A line for each commit that belongs to this one. They are untrusted text."""
        lines = (wording.in_one_line(*other) for test in self.tests for other in wording.further(test.finding))
        return list(dict.fromkeys(lines))[:_TESTS_IN_A_COMMAND]

    @property
    def author(self) -> str:
        return self.tests[0].finding.details[0].author

    @property
    def build_error(self) -> str:
        """The compiler's error, if it broke a build. It is untrusted text."""
        return next((test.finding.message for test in self.tests if test.finding.scope == BUILD), "")

    @property
    def claim(self) -> str:
        """The sentence that leads to the list of tests."""
        if self.tests[0].finding.scope == BUILD:
            return "It broke the build, as runs at this commit and at its parent show:"
        tests = plural(len(self.tests), "test")
        if not self.is_checked:
            return (
                f"It was named for {tests} before. That has not been checked on this night, so it may be out of date:"
            )
        if self.blame.is_proved:
            return f"It broke {tests}, as runs at this commit and at its parent show:"
        return f"It may have broken {tests}. Undoing it ends the failure, but no build of it has confirmed that:"


@dataclass(frozen=True)
class OpenFailures:
    """Failed tests that share a job, a cause and what is known about them."""

    category: str
    message: str  # Untrusted text, as is a part of `state`.
    state: str  # What is known, and why the search stopped.
    tests: list[str]
    commands: list[str]

    @property
    def others(self) -> str:
        """What follows the first test's name, to count the rest."""
        return f" and {len(self.tests) - 1:,} more" if len(self.tests) > 1 else ""


@dataclass(frozen=True)
class Digest:
    """What a report leads with."""

    blamed: list[BlamedCommit] = field(default_factory=list)  # Culprits before suspects, tonight's before older ones.
    open: list[OpenFailures] = field(default_factory=list)
    jobs: Sequence["AnsweredJob"] = ()

    @property
    def culprits(self) -> list[BlamedCommit]:
        """The commits that are proved for this night. Only they get an issue and a draft."""
        return [commit for commit in self.blamed if commit.blame.is_proved and commit.is_checked]

    @property
    def counts(self) -> list[str]:
        """The numbers for a title, as in "2 culprits" and "1 suspect"."""
        checked = {commit.blame for commit in self.blamed if commit.is_checked}
        verdicts = Counter(one.label.lower() for one in self.blamed if one.is_checked or one.blame not in checked)
        return [plural(count, verdict) for verdict, count in verdicts.items()]

    @property
    def is_news(self) -> bool:
        """Whether a commit was named tonight, even for an older failure."""
        return any(test.answer.found_in == test.run.record.id for commit in self.blamed for test in commit.tests)


@dataclass(frozen=True)
class AnsweredJob:
    """A job's run, with the answers that hold for its failures."""

    run: Run
    triage: Triage | None
    answers: dict[str, NightAnswer]  # By the key of a test that failed.
    began: Collection[str] = ()  # The keys of failures that began with this run, beyond those that triage calls new.


def read_digest(context: Context, jobs: Sequence[tuple[Run, Triage | None]], name: str | None) -> Digest:
    """Make the digest from the stored answers. `name` is the RUN as the user gave it.

    Answers that cannot be read give a warning, since the report is needed without them too.
    """
    answered = []
    for run, triage in jobs:
        if is_broken_build(run.record):
            stored = load_answers(context.for_run(run), run)
            answered.append(AnsweredJob(run, triage, {one.key: one for one in stored.answers} if stored else {}))
        if not (triage and run.record.counts.failed):
            continue
        try:
            streaks = streaks_of(context.for_run(run), run)
        except TorchreproError as error:
            context.progress.warn(f"Earlier nights' answers cannot be read. {first_line(error.cause)}")
            continue
        answers = {key: streak.answer for key, streak in streaks.items() if streak.answer}
        began = {key for key, streak in streaks.items() if streak.first is run}
        answered.append(AnsweredJob(run, triage, answers, began))
    return digest_of_jobs(context, answered, name)


def digest_of_jobs(context: Context, jobs: Sequence[AnsweredJob], name: str | None) -> Digest:
    """Make the digest from answers that the caller has read."""
    blamed = defaultdict(list)
    for job in jobs:
        for answer in job.answers.values():
            if blame := Blame.of(answer.finding):
                blamed[blame, answer.is_unchecked(job.run)].append(BrokenTest(job.run, answer))
    commits = []
    for (blame, _), tests in blamed.items():
        run, first = tests[0].run, tests[0].finding.test
        command = _command(context, "repro", run, name, [first])
        commits.append(BlamedCommit(blame, tests, tests[0].finding.reproduce if run.record.is_build else command))
    commits.sort(key=_urgency, reverse=True)
    return Digest(commits, [failures for job in jobs for failures in _open_failures(context, job, name)], jobs)


def _urgency(commit: BlamedCommit) -> tuple[bool, bool, bool, str, int]:
    """Rank a commit: checked ones highest, then proved ones, then by the night of its first break and by its tests."""
    first = min(commit.tests, key=lambda test: test.answer.since)
    day = first.answer.since[:8]
    return commit.is_checked, commit.blame.is_proved, first.began_tonight, day, len(commit.tests)


def _open_failures(context: Context, job: AnsweredJob, name: str | None) -> Iterator[OpenFailures]:
    run, triage = job.run, job.triage
    if is_broken_build(run.record):
        yield from _open_build(context, run, job.answers.get(BUILD), name)
    if triage is None or not run.record.counts.failed:
        return
    cause_of = {test: number for number, cause in enumerate(triage.causes) for test in cause.tests}
    known = load_known(context.for_run(run).config)
    new = {*job.began, *(case_key(test.id, test.variant) for test in triage.new)}
    groups: dict[tuple[int | None, str, bool], list[Case]] = defaultdict(list)
    for test in run.listed("failed"):
        answer = job.answers.get(test.key)
        is_open = not _has_culprit(answer) if answer else test.key in new
        if is_open and not entry_for(test, known):
            groups[cause_of.get(test.id), _state(run, answer), not answer or answer.is_open(run)].append(test)
    for (_, state, can_go_on), tests in groups.items():
        ids = list(dict.fromkeys(test.id for test in tests))
        commands = [_command(context, "repro", run, name, ids)]
        if can_go_on:
            commands.append(_command(context, "bisect", run, name, ids))
        yield OpenFailures(run.record.category, headline(tests[0].message), state, ids, list(filter(None, commands)))


def _open_build(context: Context, run: Run, answer: NightAnswer | None, name: str | None) -> Iterator[OpenFailures]:
    """Yield a failed build that has no culprit. That of a wheel or a pull request cannot have one."""
    if not toolchain_of(run) or run.record.provenance.why_partial() or (answer and _has_culprit(answer)):
        return
    commands = [_command(context, "bisect", run, name, [BUILD])] if not answer or answer.is_open(run) else []
    yield OpenFailures(BUILD, error_line(failure_of(run).error), _state(run, answer), [BUILD], commands)


def _has_culprit(answer: NightAnswer) -> bool:
    blame = Blame.of(answer.finding)
    return blame is not None and blame.is_proved


def _state(run: Run, answer: NightAnswer | None) -> str:
    if answer is None:
        return "It has not been bisected."
    finding = answer.finding
    packages = [
        f"{package.name} went from {package.before or 'absent'} to {package.after or 'absent'}."
        for package in finding.culprit_packages[:3]
    ]
    packages += [wording.in_one_line(*other) for other in wording.further(finding)]
    where = f"In {repository}:" if (repository := wording.repository_of(finding)) else ""
    why = [answer.why_open] if answer.is_open(run) else finding.notes[:1]
    when = f"This was {answer.last_check}:" if answer.is_unchecked(run) else ""
    return first_line(" ".join(filter(None, [when, where, _summary(finding), *packages, *why])), 500)


def _summary(finding: Finding) -> str:
    info, commits = VERDICTS[finding.verdict], finding.commits
    if info.is_partial and commits:  # These summaries name the commits.
        return info.summary.format(count=plural(len(commits), "commit"), first=commits[0][:12], last=commits[-1][:12])
    if info.summary and not info.is_partial:
        return info.summary
    return "" if finding.unfinished else "The search found no commit to blame."


def _command(context: Context, command: str, run: Run, name: str | None, tests: list[str]) -> str:
    """Write a command that works on any host that reaches the registry. It is empty if no test's id is safe in one."""
    tests = [test for test in tests if test.isprintable() and len(test) < 500 and not test.startswith("-")]
    if not tests:
        return ""
    registry = context.for_run(run).registry
    repository = registry.repository if registry else context.options.registry
    where = replace(context.options, platform=run.record.platform, registry=repository)
    if run.is_own and not where.on:  # The run's record supplies these.
        where = replace(where, upstream=None, engine=None, config_dir=None)
        if not registry:
            where = replace(where, platform=None, registry=None)
    start = name if name and run.origin == Origin.UNTRUSTED else run.record.id  # No store knows such a run by its id.
    if run.record.is_build:
        return advice(where, command, start, "--build")
    return advice(where, command, start, "--category", run.record.category, "--test", *tests[:_TESTS_IN_A_COMMAND])
