"""Which tests --test means. Unlike elsewhere, it may mean many."""

from collections.abc import Sequence

from torchrepro.model.testid import SEPARATOR, TestId
from torchrepro.model.testnames import read_name


def matching(pattern: str, names: dict[str, list[str]]) -> dict[str, set[int]]:
    """Their numbers, by category: the test, class or file that it names exactly, or else all that hold its words."""
    name = read_name(pattern)
    starts = tuple(name.id + end for end in ("\0", SEPARATOR, "[") if name.id)
    exact = {
        category: {number for number, test in enumerate(tests) if test.startswith(starts)}
        for category, tests in names.items()
    }
    if any(exact.values()):
        return exact
    test = TestId.parse(name.id)
    terms = (name.file, *name.terms) if name.terms else (test.module, *test.parts)
    words = [word for term in terms for word in term.lower().split("*")]
    return {category: _holding(words, tests) for category, tests in names.items()}


def _holding(words: Sequence[str], tests: list[str]) -> set[int]:
    numbers: Sequence[int] = range(len(tests))
    for word in filter(None, words):
        numbers = [number for number in numbers if word in tests[number].lower()]
    return set(numbers)
