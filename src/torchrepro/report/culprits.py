"""A bisection's findings as Markdown, to paste into an issue."""

from collections.abc import Iterator, Sequence

from torchrepro.bisect.answers import Finding
from torchrepro.investigate.signature import headline
from torchrepro.report.markdown import code_block, code_span
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.text import first_line
from torchrepro.util.units import plural

_MEANINGS = {
    "culprit": "It fails at this commit and passes at its parent:",
    "suspect": "Undoing this commit cures it, which no exact build has confirmed yet:",
    "range": "The culprit is among these commits:",
    "flaky": "It fails at random on both ends, so no commit is to blame.",
    "environment": "The good commit fails too on the bad image's toolchain, so PyTorch's sources are not to blame.",
    "already-failing": "It fails on the good end too.",
    "not-reproduced": "It does not fail here as it did.",
    "new-test": "It did not run on the good end, and it fails from the start. It arrived with:",
    "inconclusive": "There is no answer.",
}
_MAX_COMMITS = 60


def render_findings(findings: Sequence[Finding], compiles: int, probes: int) -> str:
    blocks = [block for finding in findings for block in _blocks(finding)]
    return "\n\n".join([*blocks, f"This took {plural(compiles, 'compile')} and {plural(probes, 'test run')}."]) + "\n"


def _blocks(finding: Finding) -> Iterator[str]:
    variant = f" {code_span(finding.variant)}" if finding.variant else ""
    yield f"### {finding.verdict}: {code_span(finding.test)}{variant}"
    yield _MEANINGS[finding.verdict]
    if finding.verdict == "environment" and finding.details:
        yield "These commits moved a toolchain pin:"
    if finding.details:
        lines = [_commit(commit) for commit in finding.details[:_MAX_COMMITS]]
        more = len(finding.details) - len(lines)
        yield "\n".join([*lines, *([f"- and {more} more"] if more else [])])
    if finding.packages:
        yield code_block(
            "\n".join(
                first_line(f"{p.name}: {p.before or 'absent'} -> {p.after or 'absent'}") for p in finding.packages[:100]
            )
        )
    if finding.message:
        yield code_block(headline(finding.message))
    if finding.evidence:
        rows = [f"| {seen.where} | {seen.failed} | {seen.passed} | {seen.untestable} |" for seen in finding.evidence]
        yield "\n".join(["| Commit | Failed | Passed | Untestable |", "|---|--:|--:|--:|", *rows])
    if finding.posterior is not None:
        yield f"Posterior probability: {min(finding.posterior, 0.999):.3f}"
    yield from (first_line(note, 500) for note in finding.notes)
    if finding.reproduce:
        yield f"To see it:\n\n{code_block(finding.reproduce)}"


def _commit(commit: CommitInfo) -> str:
    link = f", {commit.pull_request}" if commit.pull_request else ""
    return f"- {commit.sha} {code_span(commit.subject)} by {code_span(commit.author)}{link}"
