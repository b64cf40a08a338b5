"""Index one source tree: which tests mention what, and what calls what.

Each file's facts are cached by its content, so the next night parses only what changed.
"""

import hashlib
import os
import signal
import sqlite3
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from math import log, log1p, sqrt
from multiprocessing import get_context
from pathlib import Path

import msgspec

from torchrepro.model.progress import Progress
from torchrepro.model.testid import file_id, test_name
from torchrepro.selection.names import split_name
from torchrepro.selection.parsing import OPERATOR, Facts, parse
from torchrepro.selection.trees import NATIVE, PYTHON, Tree
from torchrepro.upstream.discovery import DISCOVER, likely_tests
from torchrepro.util.cache import read_packed, write_packed
from torchrepro.util.state import locked

VERSION = 1  # Of what `parse` returns and of Summary. Raise it when either changes.
_MAX_CALLERS = 40  # A function with more is plumbing, and says nothing about which test to run.
_SHORTEST = 20  # Added to each norm, so that a tiny test does not match on one word.
_BATCH = 1000
_KEPT_SUMMARIES = 6
_FEW_FILES = 500


def has_native_parser() -> bool:
    return bool(find_spec("tree_sitter") and find_spec("tree_sitter_cuda"))


def module_of(path: str) -> str:
    """Turn a Python file's path into its module's name."""
    return path.partition(".")[0].removesuffix("/__init__").replace("/", ".")


class Summary(msgspec.Struct):
    """The index of a whole tree. Tests are known by their number in `tests`.

    The `bytes` are postings: pairs of a test's number and a count, packed so that loading them takes no time.
    """

    tests: list[str]
    cases: list[int]
    norms: list[float]  # The length of each test's vector of words.
    words: dict[str, bytes]
    topics: dict[str, bytes]  # The words in the names of test cases.
    modules: dict[str, bytes]  # Each also counts towards its packages.
    parts: dict[str, list[int]]  # A file under test/, and the tests that run or import it.
    definers: dict[str, int]  # For each name, how many files define it.
    callers: dict[str, list[str]]
    opinfos: dict[str, list[str]]  # An operator's last name, and its OpInfos.


def postings(packed: bytes) -> Iterator[tuple[int, int]]:
    """Unpack the pairs of a test's number and a count."""
    numbers = array("H", packed)
    return zip(numbers[::2], numbers[1::2], strict=True)


def _leave_signals_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _parsed(path: str, content: bytes) -> bytes:
    return msgspec.msgpack.encode(parse(path, content))


@dataclass
class Index:
    """Parses a tree's files on demand, and caches their facts and the tree's summary in `folder`."""

    tree: Tree
    folder: Path
    progress: Progress
    parsed: int = 0

    @property
    def _edition(self) -> str:
        return f"{VERSION}-{'full' if has_native_parser() else 'python'}"

    def _key(self, path: str) -> str:
        return f"{self.tree.ids[path]}{Path(path).suffix}"

    @property
    def _database(self) -> Path:
        return self.folder / f"facts-{self._edition}.sqlite"

    def _connect(self) -> sqlite3.Connection:
        self.folder.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._database, timeout=600)
        database.execute("CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value BLOB)")
        return database

    def facts(self, paths: Iterable[str]) -> Iterator[tuple[str, Facts]]:
        """Yield each path with its facts. A damaged cache is made again."""
        paths = [path for path in paths if path in self.tree.ids]
        done = 0
        try:
            for entry in self._read(paths):
                yield entry
                done += 1
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError):  # Damage can show at any row.
            self._database.unlink(missing_ok=True)
            yield from self._read(paths[done:])

    def _read(self, paths: list[str]) -> Iterator[tuple[str, Facts]]:
        self._parse_missing(paths)
        decode = msgspec.msgpack.Decoder(Facts).decode
        with closing(self._connect()) as database:
            for path in paths:
                # A damaged row may be missing or of any type.
                query = "SELECT CAST(value AS BLOB) FROM facts WHERE key = ? AND value IS NOT NULL"
                row = database.execute(query, [self._key(path)]).fetchone()
                yield path, decode(row[0] if row else b"")

    def _parse_missing(self, paths: list[str]) -> None:
        with closing(self._connect()) as database:
            query = "SELECT 1 FROM facts WHERE key = ?"
            missing = [path for path in paths if not database.execute(query, [self._key(path)]).fetchone()]
            if len(missing) > 200:
                self.progress.say(f"Indexing {len(missing):,} files")
            for batch, values in self._parse(missing):
                with database:
                    database.executemany(
                        "INSERT OR REPLACE INTO facts VALUES (?, ?)", zip(map(self._key, batch), values, strict=True)
                    )
            self.parsed += len(missing)

    def _parse(self, paths: list[str]) -> Iterator[tuple[list[str], Iterable[bytes]]]:
        if len(paths) <= 200:
            yield paths, map(_parsed, paths, self.tree.read(paths).values())
            return
        # fork, because spawn would import nox's own main module again.
        method = get_context("fork" if os.name == "posix" else "spawn")
        with ProcessPoolExecutor(min(4, os.cpu_count() or 1), method, _leave_signals_to_parent) as pool:
            for start in range(0, len(paths), _BATCH):
                batch = paths[start : start + _BATCH]
                yield batch, pool.map(_parsed, batch, self.tree.read(batch).values(), chunksize=16)

    def _summary_file(self, accepted: Collection[str] | None) -> Path:
        identity = msgspec.msgpack.encode([sorted(self.tree.ids.items()), sorted(accepted or ())])
        return self.folder / f"summary-{self._edition}-{hashlib.sha256(identity).hexdigest()[:16]}"

    @property
    def is_ready(self) -> bool:
        """Whether `summary` takes no time to speak of: it has been made before, or the tree is small."""
        return len(self.tree.ids) <= _FEW_FILES or self._summary_file(None).exists()

    def summary(self, accepted: Collection[str] | None = None) -> Summary:
        """Return the tree's summary. Without `accepted`, the commit's list of tests, that list is guessed."""
        path = self._summary_file(accepted)
        with locked(self.folder, self.progress.say):
            if summary := read_packed(path, Summary):
                return summary
            if accepted is None:
                rules = self.tree.read([DISCOVER])[DISCOVER] if DISCOVER in self.tree.ids else b""
                accepted = likely_tests(self.tree.ids, rules)
            summary = _summarise(self, sorted(test for test in accepted if file_id(test) in self.tree.ids))
            summaries = self.folder.glob(f"summary-{self._edition}-{'[0-9a-f]' * 16}")
            for old in sorted(summaries, key=lambda file: -file.stat().st_mtime)[_KEPT_SUMMARIES:]:
                old.unlink()
            write_packed(path, summary)
        return summary


def _imported_files(path: str, facts: Facts, files: dict[str, str]) -> Counter[str]:
    """Count a file's imports of each other file. `files` maps module names to paths.

    A test also imports from test/ and from its own folder.
    """
    package = path.split("/")[:-1]
    found: Counter[str] = Counter()
    for name, count in facts.modules.items():
        if dots := len(name) - len(name.lstrip(".")):
            spellings = [[*package[: len(package) - dots + 1], *name[dots:].split(".")]]
        else:
            roots = [[], package, ["test"]] if package[0] == "test" else [[]]
            spellings = [[*root, *name.split(".")] for root in roots]
        # The last parts of a name may be a class or a function, so shorter names are tried too.
        modules = (
            ".".join(words[:end])
            for words in spellings
            for end in range(len(words), max(len(words) - name.count(".") - 1, 0), -1)
        )
        file = next((files[module] for module in modules if module in files), None)
        if file:
            found[file] += count
    return found


def _pack(counts: dict[str, dict[int, int]]) -> dict[str, bytes]:
    return {
        word: array("H", (number for test, count in tests.items() for number in (test, min(count, 65535)))).tobytes()
        for word, tests in counts.items()
    }


def _summarise(index: Index, tests: list[str]) -> Summary:
    ids = index.tree.ids
    files = {module_of(path): path for path in sorted(ids, reverse=True) if path.endswith(".py")}
    summary = Summary(tests, [0] * len(tests), [], {}, {}, {}, {}, {}, {}, {})
    known_words = _add_sources(summary, index.facts(path for path in ids if not path.startswith("test/")))

    test_files = [path for path in ids if path.startswith("test/") and path.endswith(PYTHON)]
    imports = {path: _imported_files(path, facts, files) for path, facts in index.facts(test_files)}
    own: dict[str, list[int]] = defaultdict(list)
    for number, test in enumerate(tests):
        for path in _reachable(file_id(test), imports, set()):
            summary.parts.setdefault(path, []).append(number)
        # test_jit runs jit/test_*.py, which cannot run alone; what they mention counts as its own.
        for path in _reachable(file_id(test), imports, set(tests)):
            own[path].append(number)

    words, topics, modules = (defaultdict[str, dict[int, int]](Counter) for _ in range(3))
    for path, facts in index.facts(own):
        cases = [d.name for d in facts.definitions if d.name.startswith(("test", "Test"))]
        numbers = own[path]
        if len(numbers) > 3:  # A helper that many tests import says nothing about any of them.
            numbers = [number for number in numbers if file_id(tests[number]) == path]
        for number in numbers:
            summary.cases[number] += len(cases)
            for word in facts.words.keys() & known_words:
                words[word][number] += facts.words[word]
            for topic in (topic for case in cases for topic in set(split_name(case))):
                topics[topic][number] += 1
            for file, count in imports[path].items():
                parts = module_of(file).split(".")
                for end in range(2, len(parts) + 1):
                    modules[".".join(parts[:end])][number] += count
    summary.words, summary.modules = _pack(words), _pack(modules)
    summary.topics = _pack(topics)
    squares = [0.0] * len(tests)
    for counts in words.values():
        for number, count in counts.items():
            squares[number] += (log(len(tests) / len(counts)) * log1p(count)) ** 2
    summary.norms = [sqrt(square) + _SHORTEST for square in squares]
    return summary


def _reachable(start: str, imports: dict[str, Counter[str]], barred: set[str]) -> set[str]:
    """Find the files under test/ that `start` imports at any depth, without entering the `barred` tests."""
    found, waiting = {start}, [start]
    while waiting:
        imported = imports.get(waiting.pop(), ())
        new = {path for path in imported if path in imports and test_name(path) not in barred} - found
        found |= new
        waiting += new
    return found


def _add_sources(summary: Summary, sources: Iterator[tuple[str, Facts]]) -> set[str]:
    """Add the definitions, callers and OpInfos of the sources to the summary. Returns every word they use."""
    words: set[str] = set()
    definers: Counter[str] = Counter()
    callers: dict[str, set[str]] = defaultdict(set)
    for path, facts in sources:
        words.update(facts.words)
        definers.update({definition.name for definition in facts.definitions})
        for name in facts.opinfos:
            summary.opinfos.setdefault(name.replace("nn.functional.", "").replace(".", "_"), []).append(name)
        is_public = path.endswith(PYTHON) and "/_" not in path.replace("/__init__", "")
        is_private_python = path.endswith(PYTHON) and not is_public
        is_native_test = "/test/" in path and path.endswith(NATIVE)
        if is_private_python or is_native_test:
            continue
        for definition in facts.definitions:
            caller = OPERATOR + definition.name if is_public else definition.name
            for used in definition.uses:
                if len(callers[used]) <= _MAX_CALLERS and used != caller:
                    callers[used].add(caller)
    summary.definers = dict(definers)
    summary.callers = {
        name: sorted(found) for name, found in callers.items() if name in definers and 0 < len(found) <= _MAX_CALLERS
    }
    return words | {name.removeprefix(OPERATOR) for name in definers}
