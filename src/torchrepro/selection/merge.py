"""Turn likelihoods into each category's list of tests, ranked by likelihood per second and cut at the budget.

A category gets its critical files, then the files that failed in the last run, and then the ranked files as far as the
budget allows. Critical files never count against the budget. Changed tests and earlier failures count only against one
that --budget gives.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from torchrepro.config.schema import Suite
from torchrepro.selection.likelihood import CHANGED, Likelihoods
from torchrepro.selection.tiers import Selection, categories_of, select_tier
from torchrepro.util.units import Budget

FAILED_BEFORE = "failed in the last run"
_START_UP = 25.0  # Seconds that any command costs.
_UNKNOWN_SECONDS = 60.0
# The first few are the likeliest rather than the cheapest, so that a short list is worth reading.
_HEAD = 10
_HEAD_START_UP = 600.0
_HEAD_SHARE = 0.045
_COVERAGE = 0.995  # The tail that holds the rest of the likelihood is not part of the delta.
_OPERATORS_IN_A_FILE = 600
_GPU_CODE = re.compile(
    r"\.(cu|cuh|hip)$|cuda|cudnn|cublas|cutlass|nccl|rocm|miopen|triton|torch/_inductor/|(?<![a-z])(hip|gpu)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Durations:
    """The seconds that each test file takes. An unknown one counts as the median, or else as a minute."""

    known: Mapping[str, float]
    tests: Collection[str]
    is_complete: bool = True  # False where only the long files are known, whose median would mislead.

    @cached_property
    def _typical(self) -> float:
        return median(self.known.values()) if self.known and self.is_complete else _UNKNOWN_SECONDS

    def of(self, test: str) -> float:
        return self.known.get(test, self._typical)

    def total(self, tests: Iterable[str]) -> float:
        return sum(map(self.of, tests))


def rank(chance: Mapping[str, float], durations: Durations) -> list[str]:
    """Sort the likely tests by likelihood per second. The first few favour likelihood over speed."""

    def by_value(tests: Iterable[str], start_up: float) -> list[str]:
        return sorted(tests, key=lambda test: (-chance[test] / (durations.of(test) + start_up), test))

    likely = []
    covered, goal = 0.0, _COVERAGE * sum(chance.values())
    for test in sorted(chance, key=lambda test: (-chance[test], test)):
        if covered < goal:
            likely.append(test)
            covered += chance[test]
    head: list[str] = []
    room = _HEAD_SHARE * durations.total(durations.tests)
    for test in by_value(likely, _HEAD_START_UP)[: 4 * _HEAD]:
        if len(head) < _HEAD and (not head or durations.of(test) <= max(room, _UNKNOWN_SECONDS)):
            head.append(test)
            room -= durations.of(test)
    return head + by_value(set(likely) - set(head), _START_UP)


def touches_gpu_code(paths: Iterable[str]) -> bool:
    return any(_GPU_CODE.search(path) for path in paths)


@dataclass(frozen=True)
class Merge:
    """Makes each category's selection from one ranking."""

    suite: Suite
    accepted: Collection[str]
    durations: Durations
    budget: Budget | None = None
    failed_before: Mapping[str, Collection[str]] = field(default_factory=dict)  # By category.

    def _cut(self, category: str, wanted: Iterable[tuple[str, str, str]]) -> Selection:
        """Take tests until the budget is spent. `wanted` has each with its filter and its reason, best first."""
        critical = select_tier("critical", category, self.suite, self.accepted)
        budget = self.budget or self.suite.categories[category].budget
        whole = self.durations.total(select_tier("full", category, self.suite, self.accepted).tests)
        room = budget.seconds if budget.seconds else budget.share * whole
        reasons = dict.fromkeys(critical.tests, "critical")
        keywords, left_out = {}, []
        # Left out, last night's failure would turn green with no fix.
        again = [(test, "", FAILED_BEFORE) for test in self.failed_before.get(category, ()) if test in self.accepted]
        for test, keyword, reason in (*again, *wanted):
            if test in reasons or test in left_out:
                continue
            seconds = self.durations.of(test)
            filtered = _START_UP + seconds * len(keyword.split(" or ")) / _OPERATORS_IN_A_FILE
            # A long OpInfo test runs the reached operators only.
            if keyword and filtered < seconds / 4:
                seconds, keywords[test] = filtered, keyword
            if reason in (CHANGED, FAILED_BEFORE) and self.budget is None:  # Only a budget given by name cuts these.
                reasons[test] = reason
            elif seconds <= room:
                reasons[test], room = reason, room - seconds
            else:
                left_out.append(test)
        keywords = {test: keyword for test, keyword in keywords.items() if test in reasons}
        return Selection(tuple(reasons), critical.unknown, keywords, reasons, tuple(left_out))

    def delta(
        self, category: str, ranked: Iterable[str], found: Likelihoods, on_gpu: Collection[str] | None
    ) -> Selection:
        """Select the ranked tests that belong to a category.

        `on_gpu` has the device-generic tests if they should also run on a GPU. Otherwise only a changed test runs
        twice.
        """
        gpu_category = next((name for name, other in self.suite.categories.items() if other.min_gpus), None)

        def belongs(test: str) -> bool:
            names = categories_of(test, self.suite)
            if on_gpu is None:
                return category in (names if found.reasons[test] == CHANGED else names[:1])
            is_generic = test in on_gpu and bool(names) and not self.suite.categories[names[0]].min_gpus
            return category in names or (is_generic and category == gpu_category)

        chosen = (test for test in ranked if test in self.accepted and belongs(test))
        return self._cut(category, ((test, found.filters.get(test, ""), found.reasons[test]) for test in chosen))

    def everything(self, category: str) -> Selection:
        """Select from the full tier, quickest first, so that the budget covers as many files as it can."""
        tests = sorted(select_tier("full", category, self.suite, self.accepted).tests, key=self.durations.of)
        return self._cut(category, ((test, "", "in the full tier") for test in tests))
