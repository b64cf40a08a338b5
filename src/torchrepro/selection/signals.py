"""The heuristic pass: signals that tie a changed file to a test without a call graph. Each is from 0 to 1."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import log, log1p, sqrt
from pathlib import PurePosixPath

from torchrepro.selection.index import Summary, module_of, postings
from torchrepro.selection.names import split_name

Scores = dict[int, float]  # By a test's number.
_MAX_WORDS = 400


def scaled(scores: Mapping[int, float], floor: float) -> Scores:
    """Scale scores to at most 1. `floor` keeps the best of several weak scores from looking strong."""
    top = max(scores.values(), default=0.0) + floor
    return {test: score / top for test, score in scores.items()}


@dataclass
class Signals:
    """Scores every test of one tree by each signal."""

    summary: Summary

    def _rarity(self, tests_with_it: int) -> float:
        return log((len(self.summary.tests) + 1) / (tests_with_it + 0.5))

    @cached_property
    def _by_word(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """Index the tests by the words of their file's name, and by those of their folder's."""
        in_name, in_folder = defaultdict(list), defaultdict(list)
        for number, test in enumerate(self.summary.tests):
            folder, _, name = test.rpartition("/")
            words = split_name(name)
            # test_nestedtensor is about nested, and test_torchinductor about inductor.
            stems = {stem for word in words for stem in (word.removeprefix("torch"), word.removesuffix("tensor"))}
            for word in {*words, *stems} - {""}:
                in_name[word].append(number)
            for word in set(split_name(folder)):
                in_folder[word].append(number)
        return in_name, in_folder

    @cached_property
    def _name_lengths(self) -> list[int]:
        return [len(split_name(test.rpartition("/")[2])) or 1 for test in self.summary.tests]

    def _named(self, words: Iterable[str]) -> Scores:
        scores: Scores = defaultdict(float)
        for word in set(words):
            tests = self._by_word[0].get(word, ())
            for test in tests:
                scores[test] += self._rarity(len(tests)) / self._name_lengths[test]
        return scaled(scores, 2)

    def name(self, path: str) -> Scores:
        """Score the tests that are named after the file."""
        words = split_name(PurePosixPath(path).name.partition(".")[0])
        return self._named([*words, "".join(words)])

    def folder_name(self, path: str) -> Scores:
        """Score the tests that are named after a folder of the file."""
        return self._named(split_name(path.rpartition("/")[0]))

    def folder(self, path: str) -> Scores:
        """Score the tests whose folders have the same names as the file's."""
        words = set(split_name(path.rpartition("/")[0]))
        shared = Counter(test for word in words for test in self._by_word[1].get(word, ()))
        return {test: min(count, 2) / 2 for test, count in shared.items()}

    @cached_property
    def _folder_words(self) -> list[set[str]]:
        return [set(split_name(test.rpartition("/")[0])) for test in self.summary.tests]

    def other_folder(self, path: str) -> Scores:
        """Score the tests in folders that the file has nothing to do with."""
        words = set(split_name(path))
        return {test: len(own - words) / len(own) for test, own in enumerate(self._folder_words) if own}

    def _users(self, module: str) -> Scores:
        users = list(postings(self.summary.modules.get(module, b"")))
        return {test: log1p(count) * self._rarity(len(users)) for test, count in users}

    def imports(self, path: str) -> Scores:
        """Score the tests that import the module."""
        return scaled(self._users(module_of(path)), 3) if path.endswith(".py") else {}

    def package(self, path: str) -> Scores:
        """Score the tests that use the file's packages, or the packages that its C++ implements."""
        parts = (
            path.replace("/csrc/", "/")
            .replace("aten/src/ATen/native/", "torch/")
            .replace("aten/src/ATen/", "torch/")
            .split("/")[:-1]
        )
        scores: Scores = defaultdict(float)
        for end in range(2, len(parts) + 1):
            private = ".".join([*parts[: end - 1], f"_{parts[end - 1]}"])
            for test, score in (self._users(".".join(parts[:end])) or self._users(private)).items():
                scores[test] += score
        return scaled(scores, 3)

    def mentions(self, names: Mapping[str, float], table: Mapping[str, bytes]) -> Scores:
        """Score the tests that mention these weighted names. A name counts for more the fewer tests have it."""
        scores: Scores = defaultdict(float)
        for name, weight in names.items():
            packed = table.get(name, b"")
            tests = len(packed) // 4  # A posting takes four bytes.
            if 0 < tests <= max(len(self.summary.tests) // 3, 5):
                share = weight * self._rarity(tests) / sqrt(tests)
                for test, count in postings(packed):
                    scores[test] += share * log1p(count)
        return scaled({test: sqrt(score) for test, score in scores.items()}, 1)

    def defined(self, names: Iterable[str]) -> Scores:
        """Score the tests that mention these functions or classes."""
        definers = self.summary.definers
        return self.mentions({name: 1 / definers.get(name, 1) for name in names}, self.summary.words)

    def cases_named(self, text: str) -> Scores:
        """Score the tests whose cases are named after words of the text."""
        words = split_name(text)
        return self.mentions(dict.fromkeys([*words, "".join(words)], 1.0), self.summary.topics)

    def vocabulary(self, words: Mapping[str, int]) -> Scores:
        """Score the tests that use the same rare identifiers, by the cosine of their weighted counts."""
        table, tests = self.summary.words, len(self.summary.tests)
        rarities = {word: log(tests / (len(table[word]) // 4)) for word in words.keys() & table.keys()}
        weights = {word: rarity**2 * log1p(words[word]) for word, rarity in rarities.items() if rarity > 1}
        scores: Scores = defaultdict(float)
        for word in sorted(weights, key=lambda word: (-weights[word], word))[:_MAX_WORDS]:
            for test, count in postings(table[word]):
                scores[test] += weights[word] * log1p(count)
        return scaled({test: score / self.summary.norms[test] for test, score in scores.items()}, 1e-9)

    def using(self, word: str) -> Scores:
        """Score the tests by how often they use one word."""
        return {test: min(1, log1p(count) / 4) for test, count in postings(self.summary.words.get(word, b""))}

    @cached_property
    def device_generic(self) -> Scores:
        """Score the tests that PyTorch repeats on each kind of device."""
        return dict.fromkeys(self.using("instantiate_device_type_tests"), 1.0)

    @cached_property
    def over_all_operators(self) -> Scores:
        """Score the OpInfo tests, which repeat their cases for every operator."""
        return self.using("op_db")

    @cached_property
    def expecting_failures(self) -> Scores:
        """Score the OpInfo tests with a list of failing operators, which a change can outdate."""
        return {test: score for test, score in self.using("xfail").items() if test in self.over_all_operators}

    @cached_property
    def size(self) -> Scores:
        return {test: log1p(cases) / 7 for test, cases in enumerate(self.summary.cases)}

    @cached_property
    def top_level(self) -> Scores:
        return {number: 1.0 for number, test in enumerate(self.summary.tests) if "/" not in test}
