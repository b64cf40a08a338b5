"""Order the searches of a night, so that a short budget buys the most.

1. One test of each cause, its *lead*, is searched as far as is possible with no compile. That finds a Python suspect,
   or shows that the cause is native.
2. Each suspect is confirmed, which usually takes one compile.
3. The native causes are searched, with compiles.
4. The commits that were found are tried on the other tests. A failure is attributed to one only after the test's own
   runs on both sides of it. The tests that are left start again at the first step.

When the time is up no further test run or compile starts, but one that has started is finished.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchrepro.answers.verdicts import VERDICTS, VerdictInfo
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.driver import ONLY_WHEELS, finding_with_context
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.investigate.backlog import Backlog
from torchrepro.util.errors import TorchreproError

_OUT_OF_TIME = "The time ran out. The next investigation goes on with it."
_NEEDS_COMPILE = "It takes a compile to go further. The next investigation that may compile goes on with it."


@dataclass(eq=False)
class OpenTest:
    """A failure that is to be searched tonight."""

    job: Backlog
    key: str
    search: FailureSearch
    cause: list["OpenTest"] = field(repr=False)  # All the tests with its cause, itself included.
    is_done: bool = False  # For tonight.
    tried: list["OpenTest"] = field(default_factory=list, repr=False)  # The leads whose commits were tried on it.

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


@dataclass
class Schedule:
    """Runs the searches for one platform."""

    bisection: Bisection
    causes: Sequence[list[OpenTest]]
    checkpoint: Callable[[], None]  # Pushes the answers so far, before work that may take hours.
    _leads: list[OpenTest] = field(default_factory=list)
    _pinned: dict[str, bytes] | None = None

    def run(self) -> None:
        """Search in rounds of one test for each cause, until every test is done or the time runs out."""
        try:
            while leads := self._next_leads():
                self._round(leads)
        except OutOfTime:
            for test in self._all_left():
                test.job.leave_open([test.key], _OUT_OF_TIME)

    def _next_leads(self) -> list[OpenTest]:
        firsts = [next(_left(cause), None) for cause in self.causes]
        return [test for test in firsts if test]

    def _all_left(self) -> Iterator[OpenTest]:
        for cause in self.causes:
            yield from _left(cause)

    def _round(self, leads: list[OpenTest]) -> None:
        for lead in leads:
            if not self._attribute(lead):
                with self._working_on(lead):
                    self._leads.append(lead)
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
        for test in self._all_left():
            self._attribute(test, with_suspects=True)

    def _leads_to_try(self, test: OpenTest, with_suspects: bool) -> list[OpenTest]:
        """List the leads whose commit may explain the test: culprits first, and of those its own cause's first."""
        culprits, suspects = [], []
        for lead in sorted(self._leads, key=lambda lead: lead.cause is not test.cause):
            if lead is test or lead in test.tried or not (lead.verdict and lead.verdict.is_shareable):
                continue
            if lead.verdict.is_proved:
                culprits.append(lead)
            elif with_suspects:
                suspects.append(lead)
        return culprits + suspects

    def _attribute(self, test: OpenTest, with_suspects: bool = False) -> bool:
        """Try the commits that other tests' searches found on this one. Return whether it needs no more work."""
        for lead in self._leads_to_try(test, with_suspects):
            test.tried.append(lead)
            is_explained = False
            with self._working_on(test):
                is_explained = test.search.try_answer_of(lead.search)
            if is_explained:
                self._close(test)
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
        if test.search.prober or test.search.answer or test.search.notes:
            test.job.learn(test.key, finding_with_context(test.search, test.search.options))
            test.job.save()

    def _close(self, test: OpenTest) -> None:
        """Mark a test as done for tonight, when its search has gone as far as the compiles allow."""
        answer, budget = test.job.answers[test.key], self.bisection.budget
        if answer.finding.unfinished and not test.is_done:
            compiles = self.bisection.stored_images.supply.compiles
            answer.needs_compile = True
            budget.ran_out |= compiles and not budget.allows_compile()
            test.job.leave_open([test.key], _NEEDS_COMPILE if compiles else ONLY_WHEELS)
        test.is_done = True


def _left(tests: Sequence[OpenTest]) -> Iterator[OpenTest]:
    return (test for test in tests if not test.is_done)
