"""Show progress and live output.

All that a test prints stays text: each line starts with a mark and has no control codes, so none can pass for ours.
On a screen, sentences are wrapped and ninja's lines become a bar. A file or a pipe gets them as they are.
"""

import codecs
import os
import re
import secrets
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TextIO

from msgspec.structs import asdict
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from torchrepro.model.progress import NinjaProgress, Progress
from torchrepro.model.record import Counts, StepRecord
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
_FRAMES_A_SECOND = 4
_BAR_WIDTH = 30
_UNBROKEN = re.compile(r"`[^`]*`|\([^()]{1,50}\)")  # A command, or a short remark.
_LEAD = re.compile(rf" *(?:{re.escape(MARGIN)})?")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Carry on where rich would exit. A closed screen is no reason to lose a run."""


class Terminal(Progress):
    """The user's screen or log. With --json, all of it goes to stderr."""

    def __init__(self, options: OutputOptions, allows_failures: bool = False) -> None:
        self.quiet = options.quiet
        self.hides_test_steps = False  # A bisection has hundreds, and says what they mean instead.
        self.allows_failures = allows_failures
        self.spell: Callable[[str], str] = str  # Makes the commands in a message of ours fit to paste.
        self.in_actions = os.environ.get("GITHUB_ACTIONS") == "true"
        # Actions reads the two streams in no fixed order, and commands must be switched off before any test output.
        self.stream: TextIO = sys.stderr if options.json else sys.stdout
        self.is_screen = self.stream.isatty()
        self.console = _console(self.stream)
        self.aside = self.console if self.in_actions else _console(sys.stderr)
        self._is_brief = False
        self._said: set[str] = set()
        self._live: Live | None = None
        self._pinned = self._running = ""
        self._compile = NinjaProgress()
        self._resume = secrets.token_hex(16)
        self._workflow_line(f"::stop-commands::{self._resume}")

    def close(self) -> None:
        self._workflow_line(f"::{self._resume}::")

    def _workflow_line(self, line: str) -> None:
        if self.in_actions:
            self.write(line + "\n")

    def workflow_command(self, name: str, message: str = "") -> None:
        """Send a command to GitHub Actions, which is told to ignore all other lines."""
        escaped = printable(message).replace("%", "%25").replace("\n", "%0A")
        self._workflow_line(f"::{self._resume}::\n::{name}::{escaped}\n::stop-commands::{self._resume}")

    def write(self, text: str) -> None:
        """Write straight to the file, past rich and Python's buffer, whose lock a stalled pipe would hold for good."""
        if self._live and self.is_screen:  # Only rich can write above what it keeps in view.
            self.show(Text(text.removesuffix("\n")))
            return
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
        """Print each item on a line. Text is never wrapped, so that a command or a test's id can be copied whole."""
        console = self.aside if aside else self.console
        if self._live and console.file.isatty():
            console = self._live.console
        for item in items or ("",):
            with suppress(OSError):
                shown = Text(printable(item), style) if isinstance(item, str) else item
                console.print(shown, soft_wrap=isinstance(shown, Text))

    def tell(self, message: str, style: str = "", aside: bool = False) -> None:
        """Print sentences of our own, wrapped, and with their commands ready to paste."""
        self.show(self.wrapped(self.spell(message), aside=aside), style=style, aside=aside)

    def quote(self, text: str, indent: int = 0) -> None:
        """Print other people's text, with the mark in front of each line."""
        self.show(self.wrapped("\n".join(f"{' ' * indent}{MARGIN}{line}" for line in text.split("\n"))))

    def wrapped(self, text: str, hanging: int = 2, aside: bool = False) -> str:
        """Wrap text between words, if it goes to a screen. A command in backticks stays whole."""
        console = self.aside if aside else self.console
        if not console.file.isatty():
            return text
        return "\n".join(_fill(line, console.width, hanging) for line in printable(text).split("\n"))

    def say(self, message: str) -> None:
        if self._is_brief:
            self.pin(message)
        else:
            self.tell(message, "dim", aside=True)

    def warn(self, message: str) -> None:
        self._said.add(message)
        self.tell(f"warning: {message}", "yellow", aside=True)

    def note(self, message: str, gist: str = "") -> None:
        """Show a message, unless an earlier one already held it or its `gist`."""
        if not any((gist or message) in said for said in self._said):
            self._said.add(message)
            self.tell(message, "yellow")

    def announce(self, message: str) -> None:
        if self._is_brief:
            self.pin(message)
        else:
            self.tell(message, "bold green", aside=True)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Keep the text of `pin` in view while this lasts. Other lines scroll above it."""
        screen = next((console for console in (self.aside, self.console) if console.file.isatty()), None)
        if self._live or screen is None or screen.is_dumb_terminal:
            yield
            return
        self._pinned = ""
        self._live = Live(
            console=screen, get_renderable=self._in_view, refresh_per_second=_FRAMES_A_SECOND, transient=True
        )
        try:
            with self._live:
                yield
        finally:
            self._live = None

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """Show each progress message only until the next one, while this lasts."""
        self._is_brief = True
        try:
            with self.pinning():
                yield
        finally:
            self._is_brief = False

    def pin(self, text: str) -> None:
        self._pinned = printable(text)

    def _in_view(self) -> Text:
        now, running = time.monotonic(), self._running
        if running and self._compile.total:
            running += _bar(self._compile, now)
        lines = "\n".join(filter(None, [self._pinned, running])).replace("\n", "\n  ")
        spinner = "-\\|/"[int(now * _FRAMES_A_SECOND) % 4]
        return Text.assemble((spinner, "green"), f" {lines}", no_wrap=True, overflow="ellipsis")

    @contextmanager
    def step(self, step: StepRecord, number: int, total: int) -> Iterator[Output | None]:
        """Show a step while it runs, and yield the function that takes its output."""
        title = f"{_position(step, number, total)}{first_line(step.name)}"
        margin = None if self.quiet else _Margin(self, f"{number} {MARGIN}" if self.side_by_side else MARGIN)
        output = margin.write if margin else None
        if margin:
            if not self.side_by_side:
                self.workflow_command("group", title)
            self.show(Text(title, "bold"), Text(printable(f"$ {step.command}"), "dim"))
        stays_in_view = not self.side_by_side and (self.quiet or step.kind == "compile")
        if stays_in_view and not (self.hides_test_steps and self._pinned and step.kind in ("tests", "command")):
            self._running, self._compile = title, NinjaProgress()
        try:
            with self.pinning() if stays_in_view else nullcontext():
                if not (self._live and step.kind == "compile"):
                    yield output
                    return
                lines = _CompileLines(self._compile, output, hides_progress=self.is_screen)
                try:
                    yield lines.write
                finally:
                    lines.end()
        finally:
            self._running = ""
            if margin:
                margin.end()
                if not self.side_by_side:
                    self.workflow_command("endgroup")

    def step_ended(self, step: StepRecord, number: int, total: int) -> None:
        if self._is_brief and not self.hides_test_steps:
            self.pin("")
        if self._is_brief or (self.hides_test_steps and step.kind not in ("toolchain", "compile")):
            return
        # The only command's counts are the run's, which its summary has.
        counted = in_words(step.counts)
        counts = f" ({counted})" if total > 1 and counted else ""
        title = f"{_position(step, number, total)}{first_line(step.name)}: "
        outcome = (step.outcome, STYLES.get(step.outcome, "yellow"))
        self.show(Text.assemble(title, outcome, f" in {show_duration(step.duration)}{counts}"))


def in_words(counts: Counts) -> str:
    """Return counts as in "15 passed, 2 failed"."""
    return ", ".join(f"{count:,} {status}" for status, count in asdict(counts).items() if count)


def _console(stream: TextIO) -> Console:
    with suppress(AttributeError, ValueError):
        stream.reconfigure(errors="replace")  # type: ignore[attr-defined]
    width = None if stream.isatty() else 1000  # A file has room for every table.
    return _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def _fill(line: str, width: int, hanging: int) -> str:
    if len(line) <= width:
        return line
    lead = _LEAD.match(line)[0]  # type: ignore[index]
    joined = _UNBROKEN.sub(lambda words: words[0].replace(" ", "\0"), line)
    indent = lead if lead.endswith(MARGIN) else " " * max(len(lead), hanging)
    filled = textwrap.fill(joined, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return filled.replace("\0", " ")


def _position(step: StepRecord, number: int, total: int) -> str:
    # A build finds its steps as it goes, so it has no total.
    return f"[{number}/{total}] " if step.kind in ("tests", "gpu-count") else ""


def _bar(ninja: NinjaProgress, now: float) -> str:
    filled = _BAR_WIDTH * ninja.done // ninja.total
    text = f" [{'#' * filled:.<{_BAR_WIDTH}}] {ninja.done:,}/{ninja.total:,}"
    left = ninja.seconds_left(now)
    if left is None:
        return text
    rounded = round(left / 60) * 60 if left > 90 else max(1, round(left))
    return f"{text}, about {show_duration(rounded)} left"


class _CompileLines:
    """Pass a compile's output to the progress bar. On a screen, the bar takes the place of ninja's lines."""

    def __init__(self, ninja: NinjaProgress, output: Output | None, hides_progress: bool) -> None:
        self._ninja, self._output, self._hides_progress = ninja, output, hides_progress
        self._held = b""

    def write(self, chunk: bytes) -> None:
        *lines, self._held = (self._held + chunk).replace(b"\r", b"\n").split(b"\n")
        if len(self._held) > _LONGEST_HELD:
            lines, self._held = [*lines, self._held], b""
        now, others = time.monotonic(), []
        for line in lines:
            text = printable(line.decode(errors="replace"))
            if text.strip() and not self._ninja.read(text, now):
                others.append(line + b"\n")
        shown = b"".join(others) if self._hides_progress else chunk
        if self._output and shown:
            self._output(shown)

    def end(self) -> None:
        if self._held:
            self.write(b"\n")


class _Margin:
    """Start each line of a command's output with a mark, so that none can pass for ours."""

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
            if len(text) - whole > _LONGEST_HELD:
                text, self._held = text + "\n", ""
            else:
                text, self._held = text[:whole], text[whole:]
        if text:
            body, ends_line = text.removesuffix("\n"), text.endswith("\n")
            marked = self._mark * self._at_line_start + body.replace("\n", "\n" + self._mark)
            self._terminal.write(marked + "\n" * ends_line)
            self._at_line_start = ends_line

    def end(self) -> None:
        if self._held or not self._at_line_start:
            self.write(b"\n")
