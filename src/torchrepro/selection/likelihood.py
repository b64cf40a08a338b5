"""Estimate how likely each test is to notice a change, by weighing and adding the signals of both passes.

Each changed file casts one vote, shared among the tests by a softmax over its weighted signals. A test's chance is the
sum of its shares. Between two commits only the changed lines count, and with --changed whole files.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from math import exp, log

from torchrepro.config.schema import SelectionRule
from torchrepro.selection.index import Index, Summary
from torchrepro.selection.parsing import OPERATOR, WORD, Facts
from torchrepro.selection.signals import Scores, Signals
from torchrepro.selection.structure import operators_reached, opinfo_filters
from torchrepro.selection.trees import FOLDERS, OPERATOR_LISTS, PYTHON
from torchrepro.upstream.buildinputs import is_prose

HEURISTIC, STRUCTURAL = "heuristic", "structural"
CHANGED = "changed"
# A signal at full strength multiplies a test's odds by e to this power. benchmarks/README.md says how they were set.
WEIGHTS = {
    "name": (2.3, "is named after"),
    "folder name": (2.3, "is named after a folder of"),
    "folder": (2.4, "shares its folder's name with"),
    "other folder": (-1.6, ""),
    "imports": (1.7, "imports"),
    "package": (0.7, "uses the package of"),
    "vocabulary": (4.0, "shares rare identifiers with"),
    "cases by file": (1.6, "has cases named after"),
    "cases by folder": (1.2, "has cases named after a folder of"),
    "changed names": (3.0, "uses what changed in"),
    "expected failures": (3.4, "lists failing operators, and some are in"),
    "device-generic": (1.8, "runs kernels on each device, and some are in"),
    "size": (0.8, ""),
    "size, for C++": (-2.0, ""),
    "top level": (-0.8, ""),
    "rule": (2.5, "is tied by a rule to"),
    "operators": (2.8, "calls operators reached from"),
}
_MANY_OPERATORS = 60
_FILTER_SHARE = 0.9  # A test that other changes point to as well runs whole.
_MAX_FILTERS = 30
_RULE_ONLY_SHARE = 0.5


@dataclass(frozen=True)
class Change:
    """One changed file."""

    path: str
    lines: tuple[tuple[int, int], ...] | None = None  # First and last of each hunk, in the new file. None: all of it.
    text: str = ""  # Of the hunks, with what they removed.


@dataclass
class Likelihoods:
    """Each test's chance of noticing the changes, and the strongest reason for it in words."""

    chance: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    filters: dict[str, str] = field(default_factory=dict)  # A -k that picks the reached operators, for OpInfo tests.


@dataclass
class _Vote:
    """One changed file's share for each test."""

    shares: Scores
    confidence: float | None  # The log of the summed odds. None where the link is certain.
    signals: Mapping[str, Scores]
    operators: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Ranker:
    """Turns changed files into likelihoods, and remembers each file's vote."""

    index: Index
    summary: Summary
    rules: Sequence[SelectionRule] = ()
    depth: int = 3
    passes: tuple[str, ...] = (HEURISTIC, STRUCTURAL)
    _votes: dict[Change, _Vote | None] = field(default_factory=dict)

    @cached_property
    def signals(self) -> Signals:
        return Signals(self.summary)

    def _by_rule(self, path: str) -> Scores:
        patterns = [test for rule in self.rules if any(fnmatchcase(path, p) for p in rule.paths) for test in rule.tests]
        tests = enumerate(self.summary.tests) if patterns else ()
        return {number: 1.0 for number, test in tests if any(fnmatchcase(test, pattern) for pattern in patterns)}

    def _heuristic(self, change: Change, facts: Facts, changed: list[str]) -> dict[str, Scores]:
        """Score every test by each of the heuristic pass's signals."""
        path, signals = change.path, self.signals
        folder, _, file = path.rpartition("/")
        words = facts.words if change.lines is None else Counter([*WORD.findall(change.text), *changed])
        found = {
            "name": signals.name(path),
            "folder name": signals.folder_name(path),
            "folder": signals.folder(path),
            "other folder": signals.other_folder(path),
            "imports": signals.imports(path),
            "package": signals.package(path),
            "vocabulary": signals.vocabulary(words),
            "cases by file": signals.cases_named(file.partition(".")[0]),
            "cases by folder": signals.cases_named(folder),
            "size": signals.size,
            "top level": signals.top_level,
            "rule": self._by_rule(path),
        }
        if change.lines is not None:
            found["changed names"] = signals.defined(changed)
        if not path.endswith(PYTHON):
            found |= {"device-generic": signals.device_generic, "size, for C++": signals.size}
        return found

    def _vote(self, change: Change, facts: Facts) -> _Vote | None:
        """Compute the vote of a changed source file, or None if no signal ties it to any test."""
        path, summary = change.path, self.summary
        if path.partition("/")[0] not in FOLDERS:
            return self._outside_vote(path)
        changed = [
            definition.name
            for definition in facts.definitions
            if change.lines is None
            or any(a <= definition.last_line and definition.first_line <= b for a, b in change.lines)
        ]
        found = self._heuristic(change, facts, changed) if HEURISTIC in self.passes else {}
        operators: dict[str, float] = {}
        if STRUCTURAL in self.passes and not path.endswith(PYTHON):
            operators = operators_reached(summary, changed, self.depth)
            found["operators"] = self.signals.mentions(operators, summary.words)
        mentioned = sum(OPERATOR + word in summary.definers for word in facts.words.keys() & summary.opinfos.keys())
        about_operators = 1.0 if path.endswith(OPERATOR_LISTS) else min(1.0, mentioned / _MANY_OPERATORS)
        reached = 0.6 * min(1.0, len(operators.keys() & summary.opinfos.keys()) / 6)
        strength = max(about_operators if HEURISTIC in self.passes else 0.0, reached)
        found["expected failures"] = {test: strength * score for test, score in self.signals.expecting_failures.items()}
        if not any(any(scores.values()) for scores in found.values()) or not summary.tests:
            return None
        logits = [0.0] * len(summary.tests)
        for name, scores in found.items():
            weight = WEIGHTS[name][0]
            for test, score in scores.items():
                logits[test] += weight * score
        odds = [exp(logit) for logit in logits]
        total = sum(odds)
        return _Vote({test: value / total for test, value in enumerate(odds)}, log(total), found, operators)

    def _outside_vote(self, path: str) -> _Vote | None:
        """Compute the vote of a submodule, a pin or a build file, from its name and the rules alone."""
        found = {
            "name": self.signals.name(path) if path.startswith("third_party/") else {},
            "rule": self._by_rule(path),
        }
        tied = found["name"] | found["rule"]
        shares = {test: _RULE_ONLY_SHARE * score / len(tied) for test, score in tied.items()}
        return _Vote(shares, None, found) if tied and HEURISTIC in self.passes else None

    def _own_vote(self, path: str) -> _Vote | None:
        """Compute the vote of a changed test, or of a file under test/ that tests import."""
        tests = self.summary.parts.get(path, [])
        if not tests:
            return None
        shares = {}
        for test in tests:
            is_itself = path == f"test/{self.summary.tests[test]}.py"
            shares[test] = 1.0 if is_itself else 1 / len(tests) ** 0.5
        return _Vote(shares, None, {})

    def likelihoods(self, changes: Iterable[Change]) -> Likelihoods:
        """Add up the votes of all the changes. Prose, such as documentation, has none."""
        changes = [change for change in changes if not is_prose(change.path)]
        new = [change for change in changes if change not in self._votes]
        facts = dict(self.index.facts({change.path for change in new if not change.path.startswith("test/")}))
        for change in new:
            own = self._own_vote(change.path) if HEURISTIC in self.passes else None
            self._votes[change] = own or self._vote(change, facts.get(change.path, Facts()))
        votes = [(change.path, vote) for change in changes if (vote := self._votes[change])]
        surest = max((vote.confidence for _, vote in votes if vote.confidence is not None), default=0.0)
        chance: Scores = defaultdict(float)
        through_operators: Scores = defaultdict(float)
        best: dict[int, tuple[float, str, _Vote]] = {}
        operators: dict[str, float] = {}
        for path, vote in votes:
            # A file that matches no test well spreads its vote thin, and counts for less.
            weight = 1.0 if vote.confidence is None else exp((vote.confidence - surest) / 2)
            for test, share in vote.shares.items():
                chance[test] += weight * share
                through_operators[test] += weight * share if vote.operators else 0.0
                if test not in best or weight * share > best[test][0]:
                    best[test] = (weight * share, path, vote)
            operators |= {name: max(value, operators.get(name, 0.0)) for name, value in vote.operators.items()}
        names = self.summary.tests
        result = Likelihoods()
        for test, total in chance.items():
            _, path, vote = best[test]
            result.chance[names[test]] = total
            result.reasons[names[test]] = _reason(test, names[test], path, vote)
        if keywords := opinfo_filters(self.summary, operators):
            nearest = sorted(keywords, key=lambda word: (-keywords[word], word))[:_MAX_FILTERS]
            chosen = " or ".join(sorted(nearest))
            result.filters = {
                names[test]: chosen
                for test in self.signals.over_all_operators
                if through_operators.get(test, 0.0) > _FILTER_SHARE * chance.get(test, 0.0)
            }
        return result


def _reason(test: int, name: str, path: str, vote: _Vote) -> str:
    """Put the strongest signal between a test and a changed file into words."""
    if not vote.signals:
        return CHANGED if path == f"test/{name}.py" else f"imports {path}"
    parts = {
        signal: WEIGHTS[signal][0] * scores.get(test, 0.0)
        for signal, scores in vote.signals.items()
        if WEIGHTS[signal][1]
    }
    strongest = max(parts, key=parts.__getitem__, default="")
    return f"{WEIGHTS[strongest][1]} {path}" if parts.get(strongest, 0.0) > 0.3 else f"has a weak tie to {path}"
