"""The `doctor` command: check this host, and show each finding with its fix."""

from dataclasses import asdict

from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.upkeep.doctor_checks import judge
from torchrepro.upkeep.doctor_facts import examine, require_known_platform
from torchrepro.util.errors import InfraError
from torchrepro.util.text import printable
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "problem": "bold red"}
_INDENT = 19


def run(context: Context, terminal: Terminal) -> Result:
    require_known_platform(context)
    findings = judge(examine(context))
    for finding in findings:
        first, *rest = terminal.spell(finding.message + (f"\nFix: {finding.fix}" if finding.fix else "")).split("\n")
        text = f"\n{' ' * _INDENT}".join([f"{finding.level:<9}{finding.check:<10}{first}", *rest])
        line = Text(terminal.wrapped(printable(text), hanging=_INDENT))
        line.stylize(_STYLES[finding.level], 0, len(finding.level))
        terminal.show(line)
    problems, warnings = (sum(finding.level == level for finding in findings) for level in ("problem", "warning"))
    terminal.show("", f"{plural(problems, 'problem')}, {plural(warnings, 'warning')}.", style="bold")
    document = {"problems": problems, "warnings": warnings, "findings": [asdict(finding) for finding in findings]}
    return Result(InfraError.exit_code if problems else 0, document)
