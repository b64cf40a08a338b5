"""Decide what there is to bisect for one job of a night, and keep its answers as they come.

It takes the night's new failures, those whose earlier answer is unfinished or names a cause, and older ones that nobody
has investigated if they began within the nights that triage looks back on. Each is searched from its streak's good end
to this night. Known and disputed failures are left out. A test that needs more GPUs than this host has stays open.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from msgspec import structs

from torchrepro.answers.checks import holds, renewed, says_less
from torchrepro.answers.findings import PYTORCH, Finding
from torchrepro.answers.stored import Blame, JobAnswers, NightAnswer, add_answers, push_answers, save_answers
from torchrepro.answers.streaks import streaks_of
from torchrepro.bisect.commits.commit_range import MAX_COMMITS
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.questions import Question, project_between, questions_of
from torchrepro.model.record import Case, now
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions
from torchrepro.triage.known_failures import entry_for, load_known
from torchrepro.triage.result import Triage
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpu_shortage

_NOT_REACHED = "The investigation has not reached it yet."
_LEFT_OUT = "A known or disputed failure is not searched."
_TOO_OLD = f"Its good end is more than {MAX_COMMITS:,} commits back, which is too far to search."
_MOST_PUSHES = 10  # While each answer changes once, not counting those that follow a compile.
_MAX_NEW_TESTS = 1000  # For each job and night. The causes take turns, so that a large one hides no other.


@dataclass
class Backlog:
    """The failures of one job, each with its answer so far."""

    context: Context
    run: Run
    triage: Triage
    answers: dict[str, NightAnswer]  # By the test's key.
    errors: list[TorchreproError] = field(default_factory=list)
    push_error: InfraError | None = None  # Of the last push.
    _left_out: Collection[str] = ()
    _before: dict[str, NightAnswer] = field(default_factory=dict)  # The answers that tonight's searches started from.
    _unsaved: set[str] = field(default_factory=set)
    _unpushed: set[str] = field(default_factory=set)
    _has_file: bool = False
    _is_pushed: bool = False
    _updated: datetime = field(default_factory=now)  # Of the last change, since another host may know more by now.

    @classmethod
    def of(cls, context: Context, run: Run, triage: Triage) -> "Backlog":
        """Take over the answers that still hold, and open one for each other failure whose start is known."""
        known, answers, unanswered = load_known(context.config), {}, []
        streaks, left_out = streaks_of(context, run), set()
        for key, streak in streaks.items():
            is_wanted = not (streak.case.disputed or entry_for(streak.case, known))
            if streak.answer and (is_wanted or not streak.answer.finding.unfinished):
                answer = answers[key] = streak.answer
                if answer.is_unchecked(run) and not (answer.why_open and is_wanted):
                    answer.why_open = _NOT_REACHED if is_wanted else _LEFT_OUT
                if not is_wanted:
                    left_out.add(key)
            elif is_wanted and (streak.has_start or streak.first.record.sha == run.record.sha):
                unanswered.append(streak)
        place = {test: at for cause in triage.causes for at, test in enumerate(cause.tests)}
        for streak in sorted(unanswered, key=lambda streak: place.get(streak.case.id, 0))[:_MAX_NEW_TESTS]:
            case, first = streak.case, streak.first.record
            finding = Finding(test=case.id, variant=case.variant, verdict="inconclusive", bad=first.sha)
            finding.good, finding.unfinished = streak.failed_otherwise_at, True
            answers[case.key] = NightAnswer(finding=finding, since=first.id, why_open=_NOT_REACHED)
        return cls(context, run, triage, {key: answers[key] for key in streaks if key in answers}, _left_out=left_out)

    def causes(self, options: BisectOptions) -> list[dict[str, Question]]:
        """Group the tests that this host can take further, by their cause, their first night and what is known."""
        cause_of = {test: number for number, cause in enumerate(self.triage.causes) for test in cause.tests}
        keys, named = [], defaultdict(set)
        for key, answer in self.answers.items():
            if blame := Blame.of(answer.finding):
                named[cause_of.get(answer.finding.test)].add(blame.commit)
            can_go_on = self._may_compile(answer, options) or not answer.needs_compile
            is_ours = key not in self._left_out and self.is_in_share(answer.finding.test)
            if answer.is_open(self.run) and can_go_on and is_ours:
                keys.append(key)
        causes: dict[tuple[int, str, frozenset[str]], dict[str, Question]] = defaultdict(dict)
        for key, question in self._runnable(keys, options):
            answer, cause = self.answers[key], cause_of.get(question.target.id, len(cause_of))
            finding = answer.finding
            commits = frozenset(() if finding.verdict == "environment" else finding.commits)
            question = replace(question, likely=commits or frozenset(named[cause]))
            if finding.repository != PYTORCH:
                question = self._with_good_project(question, finding)
            elif finding.good and not (question.good and question.good.sha == finding.good):
                if self._is_too_old(finding.good):
                    self.leave_open([key], _TOO_OLD)
                    continue
                if holds(self.context, self.run.record.sha, finding.good):
                    question = replace(question, good=End(finding.good))
            causes[cause, answer.since, commits if answer.names_cause else frozenset()][key] = question
        return [causes[cause] for cause in sorted(causes, key=lambda cause: cause[:2])]

    def _with_good_project(self, question: Question, finding: Finding) -> Question:
        """Give a project's failure the good end of its answer, if its last pass is too long ago to be found."""
        if question.project or not finding.good:
            return question
        return replace(question, project=project_between(self.context, finding.good, self.run, BisectOptions()))

    def is_in_share(self, test: str) -> bool:
        share = self.context.workspace.share
        return share is None or test in share.tests

    def _is_too_old(self, good: str) -> bool:
        """Tell whether a good end is further back than a search can go."""
        context, sha = self.context, self.run.record.sha

        def count() -> str:
            return context.mirror.git.attempt("rev-list", "--first-parent", "--count", f"{good}..{sha}").text

        is_known = FULL_ID.fullmatch(good) and holds(context, sha, good)
        return bool(is_known) and int(context.workspace.once(("distance", good, sha), count) or 0) > MAX_COMMITS

    def _may_compile(self, answer: NightAnswer, options: BisectOptions) -> bool:
        is_enough = options.no_confirm and answer.finding.verdict == "suspect"
        return supply_of(self.context).compiles and options.max_compiles != 0 and not is_enough

    def _runnable(self, keys: list[str], options: BisectOptions) -> Iterator[tuple[str, Question]]:
        """Yield the key and the question of each test that this host can run. The others stay open."""
        try:
            failures = {case.key: case for case in self.run.listed("failed")}
            cases = self._with_enough_gpus([failures[key] for key in keys if key in failures])
            questions = list(questions_of(self.context, self.run, cases, options)) if cases else []
        except TorchreproError as error:
            self.give_up(keys, error)
            return
        yield from zip((case.key for case in cases), questions, strict=True)

    def _with_enough_gpus(self, cases: list[Case]) -> list[Case]:
        runnable, shortages = [], []
        for case in cases:
            if shortage := gpu_shortage(self.context, self.run.record.steps[case.step].needs.min_gpus):
                self.answers[case.key].why_open = f"The host of the investigation could not run it. {shortage}"
                shortages.append(shortage)
            else:
                runnable.append(case)
        if shortages:
            self.context.progress.warn(f"The failures of {self.run.record.category} stay open. {shortages[0]}")
        return runnable

    def give_up(self, keys: list[str], error: TorchreproError) -> None:
        """Leave these tests open for tonight. One error must not cost the other failures their answers."""
        self.errors.append(error)
        self.context.progress.warn(f"{first_line(keys[0])} stays open. {error}")
        self.leave_open(keys, f"The search ended in an error. {first_line(error.cause)}")

    def leave_open(self, keys: list[str], why: str) -> None:
        """Note why the search stopped, for those of the tests that are unfinished or unchecked."""
        for answer in (self.answers[key] for key in keys):
            answer.why_open = why if answer.is_open(self.run) else ""
        self._unsaved.update(keys)
        self._unpushed.update(keys)
        self._is_pushed, self._updated = False, now()

    def learn(self, key: str, finding: Finding, images: Collection[str] = (), is_a_guess: bool = False) -> None:
        """Keep what a search has found so far, unless more was known already. A guess is a range with no proof."""
        context, run = self.context, self.run
        before = self._before.setdefault(key, self.answers[key])
        is_too_weak = is_a_guess and before.is_unchecked(run) and before.finding.verdict != "range"
        if is_too_weak or says_less(context, run, finding, before):
            answer = structs.replace(before, images=sorted({*before.images, *images}))
        else:
            answer = structs.replace(renewed(context, run, finding, before), images=sorted(images))
        answer.needs_compile = False
        self.answers[key] = answer
        self.leave_open([key], "The search was interrupted.")  # Stands if the process dies before it is replaced.

    def _stored(self, keys: Iterable[str]) -> JobAnswers:
        return JobAnswers(run=self.run.record.id, updated=self._updated, answers=[self.answers[key] for key in keys])

    def save(self) -> None:
        """Store all the answers, as one file."""
        save_answers(self.context, self.run, self._stored(self.answers))
        self._unsaved.clear()
        self._has_file = True

    def save_changes(self) -> None:
        """Store the answers that have changed, which costs the same however many others there are."""
        if not self._has_file:
            self.save()
        elif self._unsaved:
            add_answers(self.context, self.run, self._stored(self._unsaved))
            self._unsaved.clear()

    @property
    def is_worth_a_push(self) -> bool:
        """Whether enough has changed. A push sends every answer, so one for each test would send their square."""
        return len(self._unpushed) * _MOST_PUSHES >= len(self.answers)

    def push(self) -> None:
        """Save the answers and push them. An error is kept for later, so a registry that is down stops no search."""
        if self._is_pushed:
            return
        self.save()
        self._unpushed.clear()
        try:
            push_answers(self.context, self.run)
            self._is_pushed, self.push_error = True, None
        except InfraError as error:
            self.push_error = error
