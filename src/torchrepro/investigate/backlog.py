"""Decide what there is to bisect for one job of a night, and keep its answers as they come.

It takes the night's new failures, those that an earlier investigation left unfinished, and older ones that nobody has
investigated if they began within the nights that triage looks back on. Known and disputed failures are left out. A test
that needs more GPUs than this host has stays open.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import Blame, JobAnswers, NightAnswer, push_answers, save_answers
from torchrepro.answers.streaks import streaks_of
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.questions import Question, questions_of
from torchrepro.model.record import Case, now
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions
from torchrepro.store.lookup import NoRun, find_runs
from torchrepro.triage.known_failures import entry_for, load_known
from torchrepro.triage.result import Triage
from torchrepro.triage.timeline import Timeline
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpu_shortage

_NOT_REACHED = "The investigation has not reached it yet."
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
    _is_pushed: bool = False
    _updated: datetime = field(default_factory=now)  # Of the last change, since another host may know more by now.

    @classmethod
    def of(cls, context: Context, run: Run, triage: Triage) -> "Backlog":
        """Take over the answers that still hold, and open one for each other failure whose start is known."""
        known, answers, unanswered = load_known(context.config), {}, []
        streaks = streaks_of(context, run)
        for key, streak in streaks.items():
            is_wanted = not (streak.case.disputed or entry_for(streak.case, known))
            if streak.answer and (is_wanted or not streak.answer.finding.unfinished):
                answers[key] = streak.answer
            elif is_wanted and (streak.has_start or streak.first.record.sha == run.record.sha):
                unanswered.append(streak)
        place = {test: at for cause in triage.causes for at, test in enumerate(cause.tests)}
        for streak in sorted(unanswered, key=lambda streak: place.get(streak.case.id, 0))[:_MAX_NEW_TESTS]:
            case, first = streak.case, streak.first.record
            finding = Finding(test=case.id, variant=case.variant, verdict="inconclusive", bad=first.sha)
            finding.good, finding.unfinished = streak.failed_otherwise_at, True
            answers[case.key] = NightAnswer(finding=finding, since=first.id, why_open=_NOT_REACHED)
        return cls(context, run, triage, {key: answers[key] for key in streaks if key in answers})

    def causes(self, options: BisectOptions) -> list[dict[str, Question]]:
        """Group the tests that this host can take further, by their cause and the night on which they began."""
        cause_of = {test: number for number, cause in enumerate(self.triage.causes) for test in cause.tests}
        nights, named = defaultdict(list), defaultdict(set)
        for key, answer in self.answers.items():
            if blame := Blame.of(answer.finding):
                named[cause_of.get(answer.finding.test)].add(blame.commit)
            if answer.finding.unfinished and (self._may_compile(answer, options) or not answer.needs_compile):
                nights[answer.since].append(key)
        causes: dict[tuple[int, str], dict[str, Question]] = defaultdict(dict)
        for since, keys in nights.items():
            for key, question in self._runnable(since, keys, options):
                finding, cause = self.answers[key].finding, cause_of.get(question.target.id, len(cause_of))
                question = replace(question, likely=frozenset(finding.commits or named[cause]))
                if finding.good and not (question.good and question.good.sha == finding.good):
                    question = replace(question, good=End(finding.good))
                causes[cause, since][key] = question
        return [causes[cause] for cause in sorted(causes)]

    def _may_compile(self, answer: NightAnswer, options: BisectOptions) -> bool:
        is_enough = options.no_confirm and answer.finding.verdict == "suspect"
        return supply_of(self.context).compiles and options.max_compiles != 0 and not is_enough

    def _runnable(self, since: str, keys: list[str], options: BisectOptions) -> Iterator[tuple[str, Question]]:
        """Yield the key and the question of each test that this host can run. The others stay open."""
        context = self.context
        try:
            first = self._first_night(since)
            failures = {case.key: case for case in first.listed("failed")}
            cases = self._with_enough_gpus(first, [failures[key] for key in keys if key in failures])
            questions = list(questions_of(context, first, cases, options)) if cases else []
        except TorchreproError as error:
            self.give_up(keys, error)
            return
        yield from zip((case.key for case in cases), questions, strict=True)

    def _with_enough_gpus(self, run: Run, cases: list[Case]) -> list[Case]:
        runnable, shortages = [], []
        for case in cases:
            if shortage := gpu_shortage(self.context, run.record.steps[case.step].needs.min_gpus):
                self.answers[case.key].why_open = f"The host of the investigation could not run it. {shortage}"
                shortages.append(shortage)
            else:
                runnable.append(case)
        if shortages:
            self.context.progress.warn(f"The failures of {self.run.record.category} stay open. {shortages[0]}")
        return runnable

    def _first_night(self, since: str) -> Run:
        """Open the run in which a failure began. If its record is gone, tonight's failure is searched instead."""
        if since == self.run.record.id:
            return self.run
        for night in Timeline.before(self.context, self.run, with_own_commit=True).nights():
            if night.record.id == since:
                return night
        try:
            return find_runs(self.context, since, self.run.record.category)[0]
        except NoRun:
            return self.run

    def give_up(self, keys: list[str], error: TorchreproError) -> None:
        """Leave these tests open for tonight. One error must not cost the other failures their answers."""
        self.errors.append(error)
        self.context.progress.warn(f"{first_line(keys[0])} stays open. {error}")
        self.leave_open(keys, f"The search ended in an error. {first_line(error.cause)}")

    def leave_open(self, keys: list[str], why: str) -> None:
        """Note why the search stopped, for those of the tests whose finding is unfinished."""
        for answer in (self.answers[key] for key in keys):
            answer.why_open = why if answer.finding.unfinished else ""
        self._is_pushed, self._updated = False, now()

    def learn(self, key: str, finding: Finding) -> None:
        """Keep what a search has found so far, unless more was known already."""
        answer = self.answers[key]
        known = answer.finding
        if not _says_less(finding, known):
            answer.finding = msgspec.structs.replace(
                finding, test=known.test, variant=known.variant, good=finding.good or known.good
            )
            if (finding.verdict, finding.commits) != (known.verdict, known.commits):
                answer.found_in = self.run.record.id
        answer.needs_compile = False
        self.leave_open([key], "The search was interrupted.")  # Stands if the process dies before it is replaced.

    def save(self) -> None:
        answers = JobAnswers(run=self.run.record.id, updated=self._updated, answers=list(self.answers.values()))
        save_answers(self.context, self.run, answers)

    def push(self) -> None:
        """Save the answers and push them. An error is kept for later, so a registry that is down stops no search."""
        if self._is_pushed:
            return
        self.save()
        try:
            push_answers(self.context, self.run)
            self._is_pushed, self.push_error = True, None
        except InfraError as error:
            self.push_error = error


def _says_less(new: Finding, old: Finding) -> bool:
    """Tell whether a search got less far than the last one. That happens when it starts again on another host."""
    if not new.unfinished or not VERDICTS[old.verdict].is_partial or new.verdict == "suspect":
        return False
    return not VERDICTS[new.verdict].is_answer or set(old.commits) <= set(new.commits)
