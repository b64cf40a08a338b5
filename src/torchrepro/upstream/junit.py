"""Read the JUnit XML of one test process, in constant memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from torchrepro.core.record import Attempt
from torchrepro.core.testid import case_id

MAX_MESSAGE = 2000
MAX_DETAILS = 6000
_CHUNK = 2**20
_TIMESTAMP = re.compile(rb'<testsuite [^>]*?timestamp="([^"]+)"')


class DamagedReport(Exception):
    pass


@dataclass(slots=True)
class ReportedCase:
    id: str
    seconds: float
    outcome: Attempt = "passed"
    reruns: int = 0
    message: str = ""
    details: str = ""


def written_at(path: Path) -> tuple[bytes, int]:
    """A sort key. File names are random, so only the suite's timestamp orders retries."""
    with path.open("rb") as file:
        match = _TIMESTAMP.search(file.read(4096))
    return (match[1] if match else b"", path.stat().st_mtime_ns)


def read_cases(path: Path, file: str) -> Iterator[ReportedCase]:
    """`file` is the id of the test file that ran, for cases that do not name theirs."""
    reader = _Reader(file)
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
    file: str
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
            case.message = case.message or attributes.get("message", "")[:MAX_MESSAGE]
            if tag == "rerun":
                case.reruns += 1
            else:
                case.outcome = "failed"
        elif tag == "skipped" and case.outcome == "passed":
            case.outcome = "skipped"

    def text(self, text: str) -> None:
        if self.collecting and self.case:
            self.case.details = (self.case.details + text)[-MAX_DETAILS:]

    def end(self, tag: str) -> None:
        self.collecting = False
        if tag == "testcase" and self.case:
            if self.case.id:
                self.finished.append(self.case)
            self.case = None

    def identify(self, attributes: dict[str, str]) -> str:
        name, qualified = attributes.get("name", ""), attributes.get("classname", "")
        if not name:  # pytest leaves an empty element for a test that was interrupted.
            return ""
        if not qualified:  # The file could not be collected.
            return self.file
        # Until PyTorch tidies the report, the class carries its module: test.dir.module.Class.
        owner = qualified.rpartition(".")[2]
        is_function = self.file.endswith(f"/{owner}.py")
        file = case_id(attributes["file"].replace("\\", "/")) if "file" in attributes and not is_function else self.file
        return f"{file}::{name}" if is_function else f"{file}::{owner}::{name}"


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return seconds if 0 <= seconds < 1e9 else 0.0
