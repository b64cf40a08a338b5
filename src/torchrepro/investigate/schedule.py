"""Order the searches of a night, so that a short budget buys the most.

1. One test of each cause, its *lead*, is searched as far as is possible with no compile. That finds a Python suspect,
   or shows that the cause is native.
2. Each suspect is confirmed, which usually takes one compile.
3. The native causes are searched, with compiles.
4. The commits that were found are tried on the other tests. A failure is attributed to one only after the test's own
   runs on both sides of it. The tests that are left start again at the first step.
5. Last, a culprit that moved a submodule or a pin is searched inside.

The night's new failures go through all of that first, and then the older ones, whose answers are checked again.
When the time is up no further test run or compile starts, but one that has started is finished.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS, VerdictInfo
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.driver import finding_with_context
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.repositories.inside import go_inside
from torchrepro.bisect.repositories.whose import with_moves
from torchrepro.investigate.backlog import Backlog
from torchrepro.investigate.kept_images import images_of
from torchrepro.util.errors import TorchreproError

_OUT_OF_TIME = "The time ran out. The next investigation goes on with it."
_NEEDS_COMPILE = "It takes a compile to go further. The next investigation that may compile goes on with it."
# Each test that a commit explains lets it be tried in vain on so many others. With no limit, a night with many culprits
# would try each on every test. A search that finds the commit again renews this.
_MISSES_FOR_A_HIT = 5


@dataclass(eq=False)
class OpenTest:
    """A failure that is to be searched tonight."""

    job: Backlog
    key: str
    search: FailureSearch
    cause: list["OpenTest"] = field(repr=False)  # All the tests with its cause, itself included.
    is_done: bool = False  # For tonight.
    finding: Finding | None = None  # Of tonight's search, which may say less than its answer.
    tried: set["_Named"] = field(default_factory=set, repr=False)

    @property
    def verdict(self) -> VerdictInfo | None:
        return VERDICTS[self.search.answer.verdict] if self.search.answer else None

    @property
    def cost_to_finish(self) -> int:
        """A rank for the work that is left."""
        if self.verdict:
            return 0
        investigation = self.search.investigation
        return 1 if investigation and investigation.suspect else 2  # One compile, or a search over compiles.


@dataclass(eq=False)
class _Named:
    """A culprit or suspect that tonight's searches have found."""

    commit: str
    is_proved: bool
    lead: OpenTest  # The first test that it explained.
    explained: set[OpenTest] = field(default_factory=set)
    causes: set[int] = field(default_factory=set)  # The `id` of each of their causes.
    misses: int = 0

    @property
    def is_worth_trying(self) -> bool:
        return self.misses < _MISSES_FOR_A_HIT * len(self.explained)


@dataclass
class Schedule:
    """Runs the searches for one platform."""

    bisection: Bisection
    causes: Sequence[list[OpenTest]]
    checkpoint: Callable[[], None]  # Pushes the answers so far, before work that may take hours.
    _named: dict[tuple[str, str, bool], _Named] = field(default_factory=dict)
    _pinned: dict[str, bytes] | None = None

    def run(self) -> None:
        """Search in rounds of one test for each cause, until every test is done or the time runs out."""
        new = [cause for cause in self.causes if cause[0].job.answers[cause[0].key].since == cause[0].job.run.record.id]
        try:
            for causes in (new, self.causes):
                while leads := [lead for cause in causes if (lead := next(_left(cause), None))]:
                    self._round(leads, causes)
            for test in (test for cause in self.causes for test in cause if test.finding):
                self._go_inside(test)
        except OutOfTime:
            for test in _all_left(self.causes):
                test.job.leave_open([test.key], _OUT_OF_TIME)

    def _round(self, leads: list[OpenTest], causes: Sequence[list[OpenTest]]) -> None:
        for lead in leads:
            if not self._attribute(lead):
                with self._working_on(lead):
                    lead.search.start()
        for lead in sorted(_left(leads), key=lambda lead: lead.cost_to_finish):
            if not lead.verdict:
                if self._attribute(lead):
                    continue
                self.checkpoint()
            with self._working_on(lead):
                lead.search.finish()
            self._close(lead)
        self.checkpoint()
        for test in _all_left(causes):
            self._attribute(test, with_suspects=True)

    def _go_inside(self, test: OpenTest) -> None:
        for side in with_moves(test.search):
            with self._working_on(test):
                test.is_done = False
                go_inside(side)
            self._close(test)

    def _to_try(self, test: OpenTest, with_suspects: bool) -> list[_Named]:
        """List the commits that may explain the test: culprits first, and of those the likely and its cause's first."""
        question = test.search.question

        def rank(named: _Named) -> tuple[bool, bool, bool]:
            return not named.is_proved, named.commit not in question.likely, id(test.cause) not in named.causes

        untried = (named for named in self._named.values() if named.is_worth_trying and named not in test.tried)
        fitting = [named for named in untried if named.is_proved or with_suspects]
        if test.job.answers[test.key].is_proved:  # It has its own culprit, so a stranger's would be tried in vain.
            fitting = [named for named in fitting if not all(rank(named)[1:])]
        return sorted(fitting, key=rank)

    def _attribute(self, test: OpenTest, with_suspects: bool = False) -> bool:
        """Try the commits that other tests' searches found on this one. Return whether it needs no more work."""
        for named in self._to_try(test, with_suspects):
            test.tried.add(named)
            is_explained, runs_before = False, self.bisection.budget.probes
            with self._working_on(test):
                is_explained = test.search.try_answer_of(named.lead.search)
            if is_explained:
                self._close(test)
            elif self.bisection.budget.probes > runs_before:
                named.misses += 1
            if test.is_done:
                break
        return test.is_done

    @contextmanager
    def _working_on(self, test: OpenTest) -> Iterator[None]:
        """Wrap a piece of a test's search, and save what it finds. An error leaves the whole cause open for tonight."""
        search = test.search
        self.bisection.budget.check_time()
        if self._pinned is not search.question.inputs:  # Two nights' input files share their names.
            self.bisection.recorder.pin(search.question.inputs)
            self._pinned = search.question.inputs
        try:
            try:
                yield
            except OutOfTime:
                self._learn(test)
                raise
            self._learn(test)
        except TorchreproError as error:
            left = list(_left(test.cause))
            test.job.give_up([other.key for other in left], error)
            for other in left:
                other.is_done = True

    def _learn(self, test: OpenTest) -> None:
        search = test.search
        if not (search.prober or search.answer or search.notes):
            return
        finding = test.finding = finding_with_context(search, search.options)
        is_a_guess = finding.verdict == "range" and search.answer is None
        test.job.learn(test.key, finding, images_of(search), is_a_guess)
        test.job.save_changes()
        if test.verdict and test.verdict.is_shareable and finding.commits:
            key = (finding.bad, finding.commits[0], test.verdict.is_proved)
            named = self._named.setdefault(key, _Named(*key[1:], test))
            named.explained.add(test)
            named.causes.add(id(test.cause))
            test.tried.add(named)

    def _close(self, test: OpenTest) -> None:
        """Mark a test as done for tonight, when its search has gone as far as the compiles allow."""
        job, finding, budget = test.job, test.finding, self.bisection.budget
        if test.is_done:
            return
        test.is_done = True
        if finding is None or finding.unfinished:
            supply = self.bisection.stored_images.supply
            job.answers[test.key].needs_compile = True
            budget.ran_out |= supply.compiles and not budget.allows_compile()
            job.leave_open([test.key], _NEEDS_COMPILE if supply.compiles else supply.why_no_compile)
        elif job.answers[test.key].is_open(job.run):
            job.leave_open([test.key], f"The check could not decide: its search ended as `{finding.verdict}`.")
        job.save_changes()


def _left(tests: Sequence[OpenTest]) -> Iterator[OpenTest]:
    return (test for test in tests if not test.is_done)


def _all_left(causes: Sequence[list[OpenTest]]) -> Iterator[OpenTest]:
    return (test for cause in causes for test in _left(cause))
