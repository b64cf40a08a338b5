"""Parse the JUnit XML of one test process, in constant memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from xml.parsers import expat

from torchrepro.model.record import Attempt
from torchrepro.model.testid import case_id, file_id, join_id, test_name
from torchrepro.results.tracebacks import last_exception
from torchrepro.results.wrappers import error_first
from torchrepro.util.text import without_colours

MAX_MESSAGE = 2000
MAX_DETAILS = 6000
INTERNAL_ERROR = join_id("pytest", "internal")  # No test: pytest reports a crash of its own under this name.
_CHUNK = 2**20
_MAX_COMPARED = 8
_TIMESTAMP = re.compile(rb'<testsuite [^>]*?timestamp="([^"]+)"')


class DamagedReport(Exception):
    """The XML is cut off or malformed. The cases before the damage have been yielded."""

    pass


@dataclass(slots=True)
class ReportedCase:
    """One test as one report has it."""

    id: str
    seconds: float
    outcome: Attempt = "passed"
    reruns: int = 0
    failed_as_expected: bool = False
    message: str = ""
    details: str = ""
    later_messages: list[str] = field(default_factory=list)  # Of the failed attempts after the first.


def written_at(path: Path) -> tuple[bytes, int]:
    """Return a key that sorts reports by time. File names are random, so only the timestamp orders retries."""
    with path.open("rb") as file:
        match = _TIMESTAMP.search(file.read(4096))
    return (match[1] if match else b"", path.stat().st_mtime_ns)


def read_cases(path: Path, file: str) -> Iterator[ReportedCase]:
    """Yield one case for each test. `file` is the id of the file that ran, for cases that name none."""
    # Reruns, subtests and teardown errors spread a test over several elements, in ways that differ by plugin version.
    for _, elements in groupby(_read_elements(path, file), key=lambda element: element.id):
        case = next(elements)
        for later in elements:  # noqa: B031 - the rest of the group
            case.seconds += later.seconds
            case.reruns += later.reruns
            if case.outcome != "failed":
                case.outcome, case.failed_as_expected = later.outcome, later.failed_as_expected
            if not case.message:
                case.message, case.details = later.message, later.details
            elif later.message and len(case.later_messages) < _MAX_COMPARED:
                case.later_messages.append(later.message)
        if case.message == "collection failure":
            case.message = last_exception(case.details)[:MAX_MESSAGE] or case.message
        yield case


def _read_elements(path: Path, file: str) -> Iterator[ReportedCase]:
    # A command can run other files than the one that it names, and each has a folder of reports.
    reader = _Reader(file, (test_name(file).replace("/", "."), path.parent.name))
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = reader.start
    parser.EndElementHandler = reader.end
    parser.CharacterDataHandler = reader.text
    parser.StartDoctypeDeclHandler = _refuse_doctype
    with path.open("rb") as stream:
        while True:
            # expat reads an unfinished token again with each chunk; growing chunks keep a huge message linear.
            chunk = stream.read(max(_CHUNK, stream.tell() - parser.CurrentByteIndex))
            try:
                parser.Parse(chunk, not chunk)
            except (expat.ExpatError, LookupError, ValueError) as error:
                yield from reader.finished
                raise DamagedReport(f"{path.name} is cut off or damaged: {error}") from None
            yield from reader.finished
            reader.finished.clear()
            if not chunk:
                return


def _refuse_doctype(*_declaration: object) -> None:
    raise ValueError("a report has no DOCTYPE")


@dataclass
class _Reader:
    """The handlers for expat, which collect finished `testcase` elements."""

    file: str
    modules: tuple[str, ...]
    finished: list[ReportedCase] = field(default_factory=list)
    case: ReportedCase | None = None
    collecting: bool = False

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        case = self.case
        if tag == "testcase":
            self.case = ReportedCase(self.identify(attributes), _seconds(attributes.get("time", "")))
        elif case is None:
            return
        elif tag in ("failure", "error", "rerun"):
            # The first attempt's message is the one that a replay compares with.
            self.collecting = not case.message
            case.message = case.message or without_colours(attributes.get("message", ""))
            if tag == "rerun":
                case.reruns += 1
            else:
                case.outcome = "failed"
        elif tag == "skipped" and case.outcome == "passed":
            case.outcome, case.failed_as_expected = "skipped", attributes.get("type") == "pytest.xfail"

    def text(self, text: str) -> None:
        if self.collecting and self.case:
            self.case.details = without_colours(self.case.details + text)[-MAX_DETAILS:]

    def end(self, tag: str) -> None:
        self.collecting = False
        if tag == "testcase" and self.case:
            if self.case.message:  # Before it is cut, since a wrapper's message ends with the error.
                self.case.message = error_first(self.case.message, self.case.details)[:MAX_MESSAGE]
            if self.case.id:
                self.finished.append(self.case)
            self.case = None

    def identify(self, attributes: dict[str, str]) -> str:
        """Rebuild pytest's node id from a `testcase` element's attributes."""
        name, qualified = attributes.get("name", ""), attributes.get("classname", "")
        if not name:  # pytest leaves an empty element for a test that was interrupted.
            return ""
        if qualified == "pytest" and name == "internal":
            return INTERNAL_ERROR
        if not qualified:  # The file could not be collected, and `name` is its module.
            return _scope(name, self.modules) or self.file
        # pytest writes test.dir.module.Outer.Class, and PyTorch then takes all but the last part for a file.
        file = attributes.get("file", "").replace("\\", "/")
        if scope := _scope(f"{file.removesuffix('.py')}.{qualified}" if file else qualified, self.modules):
            return join_id(scope, name)
        return join_id(case_id(file) if file else self.file, qualified.rpartition(".")[2], name)


@lru_cache
def _scope(qualified: str, modules: tuple[str, ...]) -> str | None:
    """Return the id of a class or a module, if it is in one of these modules."""
    parts = qualified.replace("/", ".").removeprefix("test.").split(".")
    for module in (name.split(".") for name in modules):
        if parts[: len(module)] == module:
            return join_id(file_id("/".join(module)), *parts[len(module) :])
    return None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return seconds if 0 <= seconds < 1e9 else 0.0
