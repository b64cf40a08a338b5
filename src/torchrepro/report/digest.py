"""What every form of report leads with: the commits that broke tests, and then the failures that are still open."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import Blame, NightAnswer
from torchrepro.answers.streaks import streaks_of
from torchrepro.model.record import Case, case_key
from torchrepro.model.run import Origin, Run
from torchrepro.results.signature import headline
from torchrepro.triage.known_failures import entry_for, load_known
from torchrepro.triage.result import Triage
from torchrepro.util.errors import TorchreproError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import advice

_TESTS_IN_A_LINE = 10
_HOW = {"new-test": "added by it", "unskipped": "skipped before it", "changed-failure": "failed otherwise before it"}
_STATES = {
    "flaky": "It fails at random on the last good night too, so no commit is to blame.",
    "environment": "The cause is in the image's packages or toolchain.",
    "already-failing": "It fails on the earlier image too, so no commit in between is to blame.",
    "not-reproduced": "It did not fail again as it had.",
}


@dataclass(frozen=True)
class BrokenTest:
    run: Run
    answer: NightAnswer

    @property
    def finding(self) -> Finding:
        return self.answer.finding

    @property
    def remarks(self) -> list[str]:
        """In our own words."""
        since, how = self.answer.since, _HOW.get(self.finding.verdict)
        is_older = since != self.run.record.id
        return [*[f"failing since {since[:4]}-{since[4:6]}-{since[6:8]}"] * is_older, *filter(None, [how])]


@dataclass(frozen=True)
class BlamedCommit:
    blame: Blame
    tests: list[BrokenTest]
    command: str = ""  # It runs the first of them again.

    @property
    def label(self) -> str:
        return "Culprit" if self.blame.is_proved else "Suspect"

    @property
    def author(self) -> str:
        return self.tests[0].finding.details[0].author

    @property
    def claim(self) -> str:
        """It leads to the list of tests."""
        tests = plural(len(self.tests), "test")
        if self.blame.is_proved:
            return f"It broke {tests}, as runs at this commit and at its parent show:"
        return f"It may have broken {tests}. The failure goes when it is undone, but no exact build has confirmed that:"


@dataclass(frozen=True)
class OpenFailures:
    """Tests of one job and one cause, of which the same is known."""

    category: str
    message: str  # Other people's text, as is a part of `state`.
    state: str
    tests: list[str]
    commands: list[str]


@dataclass(frozen=True)
class Digest:
    blamed: list[BlamedCommit] = field(default_factory=list)  # Culprits before suspects, tonight's before older ones.
    open: list[OpenFailures] = field(default_factory=list)

    @property
    def culprits(self) -> list[BlamedCommit]:
        return [commit for commit in self.blamed if commit.blame.is_proved]

    @property
    def counts(self) -> list[str]:
        counts = {"culprit": len(self.culprits), "suspect": len(self.blamed) - len(self.culprits)}
        return [plural(count, noun) for noun, count in counts.items() if count]

    @property
    def is_news(self) -> bool:
        """A commit was named tonight, though perhaps for an older failure."""
        return any(test.answer.found_in == test.run.record.id for commit in self.blamed for test in commit.tests)


@dataclass(frozen=True)
class AnsweredJob:
    run: Run
    triage: Triage | None
    answers: dict[str, NightAnswer]  # By the key of a test that failed.
    began: Collection[str] = ()  # The keys of failures that began with this run, beyond those that triage calls new.


def read_digest(context: Context, jobs: Sequence[tuple[Run, Triage | None]], name: str | None) -> Digest:
    """From the stored answers. Without them a report is still due. `name` is the RUN that was asked for."""
    answered = []
    for run, triage in jobs:
        if not (triage and run.record.counts.failed):
            continue
        try:
            streaks = streaks_of(context.for_run(run), run)
        except TorchreproError as error:
            context.progress.warn(f"Earlier nights' answers cannot be read. {first_line(error.cause)}")
            continue
        answers = {key: streak.answer for key, streak in streaks.items() if streak.answer}
        answered.append(AnsweredJob(run, triage, answers, {key for key in streaks if streaks[key].first is run}))
    return digest_of_jobs(context, answered, name)


def digest_of_jobs(context: Context, jobs: Sequence[AnsweredJob], name: str | None) -> Digest:
    blamed = defaultdict(list)
    for job in jobs:
        for answer in job.answers.values():
            if blame := Blame.of(answer.finding):
                blamed[blame].append(BrokenTest(job.run, answer))
    commits = []
    for blame, tests in blamed.items():
        run, first = tests[0].run, tests[0].finding.test
        commits.append(BlamedCommit(blame, tests, _command(context, "repro", run, run.record.id, name, [first])))
    commits.sort(key=lambda commit: (commit.blame.is_proved, _night_of(commit), len(commit.tests)), reverse=True)
    return Digest(commits, [failures for job in jobs for failures in _open(context, job, name)])


def _night_of(commit: BlamedCommit) -> tuple[bool, str]:
    first = min(commit.tests, key=lambda test: test.answer.since)
    return first.answer.since == first.run.record.id, first.answer.since[:8]


def _open(context: Context, job: AnsweredJob, name: str | None) -> Iterator[OpenFailures]:
    run, triage = job.run, job.triage
    if triage is None or not run.record.counts.failed:
        return
    cause_of = {test: number for number, cause in enumerate(triage.causes) for test in cause.tests}
    groups: dict[tuple[int | None, str, str | None], list[Case]] = defaultdict(list)
    known, new = load_known(context.for_run(run).config), {case_key(test.id, test.variant) for test in triage.new}
    for test in run.listed("failed"):
        answer = job.answers.get(test.key)
        blame, is_new = answer and Blame.of(answer.finding), test.key in job.began or test.key in new
        if (blame and blame.is_proved) or not (answer or is_new) or entry_for(test, known):
            continue
        since = run.record.id if answer is None else answer.since if answer.finding.unfinished else None
        groups[cause_of.get(test.id), _state(answer), since].append(test)
    for (_, state, since), tests in groups.items():
        ids = list(dict.fromkeys(test.id for test in tests))
        starts = {"repro": run.record.id, **({"bisect": since} if since else {})}
        lines = [_command(context, command, run, start, name, ids) for command, start in starts.items()]
        yield OpenFailures(run.record.category, headline(tests[0].message), state, ids, list(filter(None, lines)))


def _state(answer: NightAnswer | None) -> str:
    if answer is None:
        return "It has not been bisected."
    finding = answer.finding
    commits = [sha[:12] for sha in finding.commits]
    if finding.verdict == "suspect" and commits:
        known = f"The suspect {commits[0]} is not confirmed."
    elif finding.verdict == "range" and commits:
        known = f"The cause is among {plural(len(commits), 'commit')}, from {commits[0]} to {commits[-1]}."
    else:
        known = _STATES.get(finding.verdict, "" if finding.unfinished else "The search found no commit to blame.")
    packages = [
        f"{p.name} went from {p.before or 'absent'} to {p.after or 'absent'}." for p in finding.culprit_packages
    ]
    why = [answer.why_open] if finding.unfinished else finding.notes[:1]
    return first_line(" ".join(filter(None, [known, *packages[:3], *why])), 500)


def _command(context: Context, command: str, run: Run, start: str, name: str | None, tests: list[str]) -> str:
    """It works on any host that reaches the registry. Empty if no test's id is fit for a command line."""
    tests = [test for test in tests if test.isprintable() and len(test) < 500 and not test.startswith("-")]
    registry = context.for_run(run).registry
    repository = registry.repository if registry else context.options.registry
    where = replace(context.options, platform=run.record.platform, registry=repository)
    if run.is_own and not where.on:  # Its record names the rest.
        where = replace(where, upstream=None, engine=None, config_dir=None)
        where = where if registry else replace(where, platform=None, registry=None)
    if name and run.origin == Origin.UNTRUSTED and start == run.record.id:  # Its id leads nowhere.
        start = name
    words = ["--category", run.record.category, "--test", *tests[:_TESTS_IN_A_LINE]]
    return advice(where, command, start, *words) if tests else ""
