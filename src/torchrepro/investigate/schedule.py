"""The order in which a night's failures are searched, so that whatever time there is goes to the most telling work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.driver import ONLY_WHEELS, finding_with_context
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.investigate.backlog import Backlog
from torchrepro.util.errors import TorchreproError

_OUT_OF_TIME = "The time ran out. The next investigation goes on with it."
_NEEDS_COMPILE = "Only a compile can say more. The next investigation that may compile goes on with it."


@dataclass(eq=False)
class OpenTest:
    job: Backlog
    key: str
    search: FailureSearch
    cause: list["OpenTest"] = field(repr=False)  # It is one of them.
    is_done: bool = False  # For tonight.
    tried: list["OpenTest"] = field(default_factory=list, repr=False)  # Their commits did not break it.

    @property
    def verdict(self) -> str | None:
        return self.search.answer.verdict if self.search.answer else None

    @property
    def cost_to_finish(self) -> int:
        """Nothing, then the one compile that confirms a suspect, then a search over compiles."""
        investigation = self.search.investigation
        return 0 if self.verdict else 1 if investigation and investigation.suspect else 2


@dataclass
class Schedule:
    bisection: Bisection
    causes: Sequence[list[OpenTest]]
    checkpoint: Callable[[], None]  # Before work that may take hours.
    _leads: list[OpenTest] = field(default_factory=list)
    _pinned: dict[str, bytes] | None = None

    def run(self) -> None:
        """A round searches one test of each cause. Another follows if their commits leave tests unexplained."""
        try:
            while leads := [lead for cause in self.causes if (lead := next(_left(cause), None))]:
                self._round(leads)
        except OutOfTime:
            for test in (test for cause in self.causes for test in _left(cause)):
                test.job.leave_open([test.key], _OUT_OF_TIME)

    def _round(self, leads: list[OpenTest]) -> None:
        for lead in leads:
            if not self._credit(lead, "culprit"):
                with self._working_on(lead):
                    self._leads.append(lead)
                    lead.search.start()
        for lead in sorted(_left(leads), key=lambda lead: lead.cost_to_finish):
            if not lead.verdict:
                if self._credit(lead, "culprit"):
                    continue
                self.checkpoint()
            with self._working_on(lead):
                lead.search.finish()
            self._close(lead)
        self.checkpoint()
        for test in (test for cause in self.causes for test in _left(cause)):
            self._credit(test, "culprit", "suspect")

    def _credit(self, test: OpenTest, *verdicts: str) -> bool:
        """Try the commits that other tests led to, its own cause's first. True if the test needs no more."""
        named = [lead for lead in self._leads if lead.verdict in verdicts and lead not in (test, *test.tried)]
        for lead in sorted(named, key=lambda lead: (lead.verdict != "culprit", lead.cause is not test.cause)):
            test.tried.append(lead)
            is_credited = False
            with self._working_on(test):
                is_credited = test.search.try_answer_of(lead.search)
            if is_credited:
                self._close(test)
            if test.is_done:
                break
        return test.is_done

    @contextmanager
    def _working_on(self, test: OpenTest) -> Iterator[None]:
        """What it learns is on disk at once, also when the time runs out."""
        search = test.search
        self.bisection.budget.check_time()
        if self._pinned is not search.question.inputs:  # Two nights have files of one name.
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
        """Its search has gone as far as the compiles allow."""
        answer, budget = test.job.answers[test.key], self.bisection.budget
        if answer.finding.unfinished and not test.is_done:
            has_wheels = self.bisection.context.config.platform.wheel
            answer.needs_compile = True
            budget.ran_out |= not (has_wheels or budget.allows_compile())
            test.job.leave_open([test.key], ONLY_WHEELS if has_wheels else _NEEDS_COMPILE)
        test.is_done = True


def _left(tests: Sequence[OpenTest]) -> Iterator[OpenTest]:
    return (test for test in tests if not test.is_done)
