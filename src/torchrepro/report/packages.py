"""What a finding says about packages, as Markdown."""

import shlex
from collections.abc import Iterator, Sequence

from packaging.utils import canonicalize_name

from torchrepro.answers.findings import Finding
from torchrepro.answers.packages import CulpritPackage
from torchrepro.report.markdown import code_block, code_span
from torchrepro.triage.result import PackageChange
from torchrepro.util.text import first_line

_MAX_LINES = 100
_MAX_LINES_BESIDE_A_CULPRIT = 10


def package_blocks(finding: Finding) -> Iterator[str]:
    culprits = finding.culprit_packages
    if culprits:
        which = "this package" if len(culprits) == 1 else "these packages"
        yield f"It is cured by having {which} as in the good image:"
        yield "\n".join(_cut([_culprit(package) for package in culprits], _MAX_LINES, "- "))
        if lines := _workaround(culprits):
            yield f"To work round it:\n\n{code_block(lines)}"
    if finding.remaining:
        yield f"No swap of Python packages cures it. These differences remain:\n\n{_changes(finding.remaining)}"
    named = {canonicalize_name(package.name) for package in culprits} | {
        canonicalize_name(change.name) for change in finding.remaining
    }
    if others := [change for change in finding.packages if canonicalize_name(change.name) not in named]:
        limit = _MAX_LINES_BESIDE_A_CULPRIT if named else _MAX_LINES
        yield f"The images {'also ' if named else ''}differ in:\n\n{_changes(others, limit)}"


def _change(change: PackageChange | CulpritPackage) -> str:
    return first_line(f"{change.name}: {change.before or 'absent'} -> {change.after or 'absent'}")


def _cut(lines: list[str], limit: int, bullet: str = "") -> list[str]:
    return [*lines[:limit], f"{bullet}and {len(lines) - limit:,} more"] if len(lines) > limit else lines


def _changes(changes: Sequence[PackageChange], limit: int = _MAX_LINES) -> str:
    return code_block("\n".join(_cut(list(map(_change, changes)), limit)))


def _culprit(package: CulpritPackage) -> str:
    release = f", whose first bad release is {code_span(package.first_bad)}" if package.first_bad else ""
    return f"- {code_span(_change(package))}{release}"


def _workaround(culprits: Sequence[CulpritPackage]) -> str:
    """Empty if pip cannot ask for the good image's copy, which is another build of the same version."""
    if any(package.before == package.after for package in culprits):
        return ""
    versions = {package.name.removeprefix("pip:"): package.before for package in culprits}
    commands = {
        "pip uninstall --yes": [name for name, version in versions.items() if version is None],
        "pip install --no-deps": [f"{name}=={first_line(version)}" for name, version in versions.items() if version],
    }
    return "\n".join(f"{command} {shlex.join(words)}" for command, words in commands.items() if words)
