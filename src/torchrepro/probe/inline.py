"""Read what a script says that it needs, in a comment block as PEP 723 has it."""

import re
import tokenize
import tomllib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from torchrepro.options.values import requirement
from torchrepro.util.errors import UsageError

_BLOCK = re.compile(r"^# /// script *\n((?:#(?: .*)?\n)*)# /// *$", re.MULTILINE)
_TORCH = re.compile(r"\s*torch(?![\w.-])", re.IGNORECASE)


@dataclass(frozen=True)
class Needed:
    packages: tuple[str, ...] = ()
    python: str = ""  # Such as >=3.11.


class _Block(msgspec.Struct, rename="kebab"):
    dependencies: list[str] = []
    requires_python: str = ""


def needed_by(script: Path) -> Needed:
    """Read a Python script's block. torch is left out, since the command says which to use."""
    try:
        with tokenize.open(script) as file:
            block = _BLOCK.search(file.read())
    except (SyntaxError, ValueError):  # Python will say so, when it is run.
        return Needed()
    if block is None:
        return Needed()
    from packaging.specifiers import SpecifierSet

    try:
        found = msgspec.convert(tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])), _Block)
        packages = [requirement(line) for line in found.dependencies if not _TORCH.match(line)]
        return Needed(tuple(packages), str(SpecifierSet(found.requires_python)))
    except ValueError as error:
        cause = f"The `# /// script` block of {script.name} is not valid: {error}."
        raise UsageError(cause, "Correct it, or remove it and use --pip.") from None
