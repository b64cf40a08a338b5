"""Show Markdown of our own on a terminal."""

import re
from collections.abc import Iterable

from rich.markdown import Markdown
from rich.text import Text

from torchrepro.cli.terminal import Terminal
from torchrepro.util.text import printable

_CODE_BLOCK = re.compile(r"(?:(?P<lead>[^\n]*)\n\n)?(?P<fence>`{3,})text\n(?P<code>.*)\n(?P=fence)", re.DOTALL)


def show_markdown(terminal: Terminal, blocks: Iterable[str]) -> None:
    """As it is, where the output is no terminal. Code is never wrapped, so that a command can be copied whole."""
    if not terminal.console.is_terminal:
        terminal.write(printable("".join(f"\n{block}\n" for block in blocks)))
        return
    for block in map(printable, blocks):
        found = _CODE_BLOCK.fullmatch(block)
        if prose := found["lead"] if found else block:
            terminal.show("", Markdown(prose, hyperlinks=False))
        if found:
            terminal.show("", *(Text(f"  {line}", "cyan") for line in found["code"].splitlines()))
