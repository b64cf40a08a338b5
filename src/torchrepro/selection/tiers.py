"""Select the fixed tiers, and sort test files into categories by the suite's rules."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache

from torchrepro.config.schema import Suite


@dataclass(frozen=True)
class Selection:
    """The test files that a category is to run."""

    tests: tuple[str, ...]
    unknown: tuple[str, ...] = ()  # Listed in the config, but not a test of this commit.
    keywords: Mapping[str, str] = field(default_factory=dict)  # A -k for those that run only in part.
    reasons: Mapping[str, str] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()  # By the budget.


def _matches(test: str, patterns: Iterable[str]) -> bool:
    return bool(_as_one(tuple(patterns)).match(test))


@cache
def _as_one(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)) or "(?!)")


def categories_of(test: str, suite: Suite) -> list[str]:
    """List a file's categories: the last whose `match` fits it, and each whose `also` does."""
    if _matches(test, suite.never):
        return []
    categories = suite.categories
    home = [name for name, category in categories.items() if _matches(test, category.match)][-1:]
    found = [*home, *(name for name, category in categories.items() if _matches(test, category.also))]
    if _matches(test, suite.cuda_only):
        with_gpu = [name for name, category in categories.items() if category.min_gpus]
        found = [name for name in found if name in with_gpu] or with_gpu[:1]
    return list(dict.fromkeys(found))


def select_tier(tier: str, category: str, suite: Suite, accepted: Collection[str] | None) -> Selection:
    """Select a category's sanity, critical or full tier.

    `accepted` is the commit's own list of tests. None leaves the names unchecked.
    """
    settings = suite.categories[category]
    listed = list(settings.sanity if tier == "sanity" else settings.critical)
    if tier == "full":
        listed += sorted(test for test in accepted or () if category in categories_of(test, suite))
    names = [test for test in dict.fromkeys(listed) if settings.min_gpus or not _matches(test, suite.cuda_only)]
    unknown = tuple(test for test in names if accepted is not None and test not in accepted)
    keywords = settings.sanity_filters if tier == "sanity" else {}
    return Selection(tuple(test for test in names if test not in unknown), unknown, keywords)
