"""Progress and live output. Everything that a test prints stays text: it is marked, and stripped of control codes."""

import codecs
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TextIO

from rich.console import Console, RenderableType
from rich.status import Status
from rich.text import Text

from torchrepro.model.progress import Progress
from torchrepro.model.record import StepRecord
from torchrepro.options.workspace import OutputOptions
from torchrepro.util.process import Output
from torchrepro.util.text import first_line, printable
from torchrepro.util.units import show_duration

STYLES = {
    **dict.fromkeys(("success", "passed"), "green"),
    **dict.fromkeys(("failure", "failed", "timed-out"), "red"),
    **dict.fromkeys(("error", "killed"), "magenta"),
}
MARGIN = "| "
_LONGEST_HELD = 2**16
_CONTROL_BYTES = bytes([*range(9), *range(11, 32), 127])
_ESCAPE_SEQUENCE = re.compile(rb"\x1b\[[0-9;?]*[ -/]*[@-~]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit here. A closed screen is no reason to lose a run."""


class Terminal(Progress):
    def __init__(self, options: OutputOptions, allows_failures: bool = False) -> None:
        self.quiet = options.quiet
        self.hides_test_steps = False  # A bisection has hundreds, and says what they mean instead.
        self.allows_failures = allows_failures
        self.in_actions = os.environ.get("GITHUB_ACTIONS") == "true"
        # Actions reads the two streams in no fixed order, and commands must be switched off before any test output.
        self.stream: TextIO = sys.stderr if options.json else sys.stdout
        self.console = _console(self.stream)
        self.aside = self.console if self.in_actions else _console(sys.stderr)
        self._pinned: Status | None = None
        self._resume = secrets.token_hex(16)
        self._workflow_line(f"::stop-commands::{self._resume}")

    def close(self) -> None:
        self._workflow_line(f"::{self._resume}::")

    def _workflow_line(self, line: str) -> None:
        if self.in_actions:
            self.write(line + "\n")

    def workflow_command(self, name: str, message: str = "") -> None:
        escaped = printable(message).replace("%", "%25").replace("\n", "%0A")
        self._workflow_line(f"::{self._resume}::\n::{name}::{escaped}\n::stop-commands::{self._resume}")

    def write(self, text: str) -> None:
        """Straight to the file, past rich and past Python's buffer, whose lock a stalled pipe would hold for good."""
        data = text.encode(self.stream.encoding or "utf-8", errors="replace")
        with suppress(OSError):
            try:
                descriptor = self.stream.fileno()
            except (OSError, ValueError):
                self.stream.write(text)
                return
            view = memoryview(data)
            while view:
                view = view[os.write(descriptor, view) :]

    def show(self, *items: RenderableType, style: str = "", aside: bool = False) -> None:
        for item in items or ("",):
            with suppress(OSError):
                shown = Text(printable(item), style) if isinstance(item, str) else item
                # Text is never wrapped, so that a command can be copied whole.
                console = self.aside if aside or (self._pinned and self.console.is_terminal) else self.console
                console.print(shown, soft_wrap=isinstance(shown, Text))

    def say(self, message: str) -> None:
        self.show(message, style="dim", aside=True)

    def warn(self, message: str) -> None:
        self.show(f"warning: {message}", style="yellow", aside=True)

    def announce(self, message: str) -> None:
        self.show(message, style="bold green", aside=True)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """For as long as `pin` is to show. Other lines scroll above it."""
        if self.aside.is_terminal:
            self._pinned = self.aside.status("")
        try:
            with self._pinned or nullcontext():
                yield
        finally:
            self._pinned = None

    def pin(self, text: str) -> None:
        if self._pinned:
            self._pinned.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))

    @contextmanager
    def step(self, step: StepRecord, number: int, total: int) -> Iterator[Output | None]:
        title = f"{_position(step, number, total)}{first_line(step.name)}"
        if self.quiet:
            has_spinner = self.console.is_terminal and not (self.side_by_side or self._pinned)
            with self.console.status(Text(title)) if has_spinner else nullcontext():
                yield None
            return
        if not self.side_by_side:
            self.workflow_command("group", title)
        self.show(Text(title, "bold"), Text(printable(f"$ {step.command}"), "dim"))
        margin = _Margin(self, f"{number} {MARGIN}" if self.side_by_side else MARGIN)
        try:
            yield margin.write
        finally:
            margin.end()
            if not self.side_by_side:
                self.workflow_command("endgroup")

    def step_ended(self, step: StepRecord, number: int, total: int) -> None:
        if self.hides_test_steps and step.kind not in ("toolchain", "compile"):
            return
        counts = f" ({step.counts})" if step.kind == "tests" else ""
        title = f"{_position(step, number, total)}{first_line(step.name)}: "
        outcome = (step.outcome, STYLES.get(step.outcome, "yellow"))
        self.show(Text.assemble(title, outcome, f" in {show_duration(step.duration)}{counts}"))


def _console(stream: TextIO) -> Console:
    with suppress(AttributeError, ValueError):
        stream.reconfigure(errors="replace")  # type: ignore[attr-defined]
    width = None if stream.isatty() else 120
    return _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def _position(step: StepRecord, number: int, total: int) -> str:
    # A build finds its steps as it goes, so it has no total.
    return f"[{number}/{total}] " if step.kind in ("tests", "gpu-count") else ""


class _Margin:
    """Starts each line of a command's output with a mark, so that none can pass for ours."""

    def __init__(self, terminal: Terminal, mark: str) -> None:
        self._terminal = terminal
        self._mark = mark
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._at_line_start = True
        self._held = ""

    def write(self, chunk: bytes) -> None:
        if b"\x1b" in chunk:
            chunk = _ESCAPE_SEQUENCE.sub(b"", chunk)
        text = self._held + self._decode(chunk.translate(None, _CONTROL_BYTES))
        if not text.isascii():
            text = printable(text)
        if self._terminal.side_by_side:  # Whole lines only, or those of two commands would mix.
            whole = text.rfind("\n") + 1
            text, self._held = (text + "\n", "") if len(text) - whole > _LONGEST_HELD else (text[:whole], text[whole:])
        if text:
            body, ends_line = text.removesuffix("\n"), text.endswith("\n")
            marked = self._mark * self._at_line_start + body.replace("\n", "\n" + self._mark)
            self._terminal.write(marked + "\n" * ends_line)
            self._at_line_start = ends_line

    def end(self) -> None:
        if self._held or not self._at_line_start:
            self.write(b"\n")
