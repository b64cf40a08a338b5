"""Show Markdown of our own on a terminal."""

import re
from collections.abc import Iterable

from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from torchrepro.cli.terminal import Terminal
from torchrepro.util.text import printable

_CODE_BLOCK = re.compile(r"(?:(?P<lead>[^\n]*)\n\n)?(?P<fence>`{3,})text\n(?P<code>.*)\n(?P=fence)", re.DOTALL)


def show_markdown(terminal: Terminal, blocks: Iterable[str]) -> None:
    """Render Markdown on a screen, and write it as it is elsewhere. Code is not wrapped, so it can be copied whole."""
    blocks = [_with_commands_spelled(terminal, block) for block in blocks]
    if not terminal.is_screen:
        terminal.write(printable("".join(f"\n{block}\n" for block in blocks)))
        return
    for block in map(printable, blocks):
        found = _CODE_BLOCK.fullmatch(block)
        prose = found["lead"] if found else block
        if prose:
            terminal.show("", _rendered(terminal, prose))
        if found:
            terminal.show("", *(Text(f"  {line}", "cyan") for line in found["code"].splitlines()))


def _rendered(terminal: Terminal, prose: str) -> SegmentLines:
    """Render Markdown without the blank lines that rich puts around a list or a table."""
    lines = terminal.console.render_lines(Markdown(prose, hyperlinks=False), pad=False)
    filled = [number for number, line in enumerate(lines) if any(part.text.strip() for part in line)]
    return SegmentLines(lines[filled[0] : filled[-1] + 1] if filled else [], new_lines=True)


def _with_commands_spelled(terminal: Terminal, block: str) -> str:
    found = _CODE_BLOCK.fullmatch(block)
    return terminal.spell(block) if found and found["code"].startswith("scripts/") else block
