"""A bisection's findings as Markdown, to paste into an issue."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise
from pathlib import Path

from torchrepro.answers.findings import Finding
from torchrepro.report.markdown import as_prose, code_block, code_span
from torchrepro.report.metrics import metric_blocks
from torchrepro.report.packages import package_blocks
from torchrepro.results.signature import headline
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.util.web import is_url
from torchrepro.workspace.context import Context

_MEANINGS = {
    "culprit": "It fails at this commit and passes at its parent:",
    "fix": "It passes at this commit and fails at its parent:",
    "no-change": "The two ends do not differ by more than the noise, so no commit is to blame.",
    "suspect": "Undoing this commit cures it, which no exact build has confirmed yet:",
    "range": "The culprit is among these commits:",
    "flaky": "It fails at random on both ends, so no commit is to blame.",
    "environment": "The cause is outside PyTorch's sources: the two images differ in their packages or toolchain.",
    "already-failing": "It fails on the good end too.",
    "not-reproduced": "It does not fail here as it did.",
    "new-test": "It did not run on the good end, and it fails from the start. It arrived with:",
    "unskipped": "It was skipped on the good end, and it fails from the moment that it runs. It runs since:",
    "skipped": "It runs at this commit's parent, and is skipped from this commit on:",
    "removed": "It is there at this commit's parent, and this commit removed or renamed it:",
    "changed-failure": "It fails in another way at this commit's parent, and as on the bad end from this commit on:",
    "inconclusive": "There is no answer.",
}
# Where the bad end lacks the commits.
_BACKWARDS = {
    "suspect": "Applying this commit to the bad end cures it, which no exact build has confirmed yet:",
    "range": "The fix is among these commits:",
    "new-test": "It is not there at this commit's parent, and arrived with this commit:",
    "unskipped": "It is skipped at this commit's parent, and runs from this commit on:",
    "changed-failure": "It fails as on the bad end at this commit's parent, and in another way from this commit on:",
}
_MAX_COMMITS = 60
_REMOTE_IMAGE = re.compile(r"(?!127\.)[\w-]+(\.[\w-]+)+(:\d+)?/.+")


def host_folders(context: Context) -> list[Path]:
    return [context.home.state, context.home.cache, context.workspace.cwd, Path.home()]


def findings_blocks(
    findings: Sequence[Finding], compiles: int, probes: int, folders: Sequence[Path] | None
) -> list[str]:
    return [*answer_blocks(findings, folders), cost(compiles, probes)]


def cost(compiles: int, probes: int) -> str:
    compiled = f"{plural(compiles, 'compile')} and " if compiles else ""
    return f"This took {compiled}{plural(probes, 'test run')}."


def answer_blocks(findings: Sequence[Finding], folders: Sequence[Path] | None) -> list[str]:
    """Paragraphs, lists and tables. `folders` are this host's, and mean nothing to a reader. None is for this host."""
    if folders is None:
        return list(_blocks(findings, is_for_here=True))
    names = sorted((re.escape(str(folder)) for folder in folders if len(folder.parts) > 1), key=len, reverse=True)
    local = re.compile(rf"(?<![\w./-])({'|'.join(names)})(?![\w.-])")
    return [local.sub("...", block) for block in _blocks(findings, is_for_here=False)]


def meaning(finding: Finding) -> str:
    """It leads to the list of the finding's commits."""
    words = (_MEANINGS | _BACKWARDS if finding.backwards else _MEANINGS)[finding.verdict]
    # The good end need not pass. Of a suspect's evidence, only the run without it is not exact.
    is_cured = all(seen.passed for seen in finding.evidence if not seen.exact)
    return words if is_cured else words.replace("cures it", "changes how it fails")


def _blocks(findings: Sequence[Finding], is_for_here: bool) -> Iterator[str]:
    for finding in findings:
        yield from _answer(finding)
        yield from _evidence(finding)
        yield from _how_to_see_it(finding, finding.reproduce if is_for_here else portable(finding.reproduce))
    for environment in dict.fromkeys(tuple(finding.environment.items()) for finding in findings if finding.environment):
        yield "The environment of the bad end:"
        yield code_block("\n".join(first_line(f"{name}: {value}") for name, value in environment))


def _answer(finding: Finding) -> Iterator[str]:
    variant = f" {code_span(finding.variant)}" if finding.variant else ""
    yield f"### {finding.verdict}: {code_span(finding.test)}{variant}"
    yield from metric_blocks(finding) if finding.metric else [meaning(finding)]
    if finding.verdict == "environment" and finding.details:
        yield "These commits moved a toolchain pin:"
    if finding.details:
        lines = [_commit(commit) for commit in finding.details[:_MAX_COMMITS]]
        more = len(finding.details) - len(lines)
        yield "\n".join([*lines, *([f"- and {more} more"] if more else [])])
    if finding.backwards and finding.verdict not in ("suspect", "range", "inconclusive"):
        which, them = ("those commits", "them") if finding.commits[1:] else ("that commit", "it")
        yield f"The good end has {which}, and the bad end lacks {them}."
    if (good := finding.good_night) and (bad := finding.bad_night):
        yield f"The night of {bad.date} is bad ({code_span(bad.version)}), and that of {good.date} is good."
    yield from package_blocks(finding)


def _evidence(finding: Finding) -> Iterator[str]:
    if finding.message:
        yield code_block(finding.message if finding.scope == "command" else headline(finding.message))
    if finding.evidence:
        rows = [
            f"| {_cell(seen.where)} | {seen.failed} | {seen.passed} | {seen.untestable} {seen.other}".rstrip() + " |"
            for seen in finding.evidence
        ]
        yield "\n".join(["| Commit | Failed | Passed | Other |", "|---|--:|--:|---|", *rows])
    if finding.posterior is not None:
        yield f"Posterior probability: {min(finding.posterior, 0.999):.3f}"
    yield from map(as_prose, finding.notes)


def _how_to_see_it(finding: Finding, line: str) -> Iterator[str]:
    if finding.command:
        yield "To see it:" if finding.scope == "command" else "To see it, in a checkout of PyTorch:"
        yield code_block(finding.command)
    if line:
        yield "Or in its image:"
        yield code_block(line)


def portable(line: str) -> str:
    """Without the options that name something on this host. Empty if that is the image, as no other would do."""
    words = shlex.split(line)
    is_local = [_names_this_host(flag, value) for flag, value in pairwise([*words, ""])]
    if "--image" in compress(words, is_local):
        return ""
    return shlex.join(word for at, word in enumerate(words) if not (is_local[at] or is_local[at - 1]))


def _names_this_host(flag: str, value: str) -> bool:
    if flag in ("--image", "--registry"):
        return not _REMOTE_IMAGE.fullmatch(value)
    return flag in ("--config-dir", "--engine", "--on", "--send-secret") or (flag == "--upstream" and not is_url(value))


def _cell(text: str) -> str:
    return as_prose(text).replace("|", "/")


def _commit(commit: CommitInfo) -> str:
    link = f", {commit.pull_request}" if commit.pull_request else ""
    return f"- {commit.sha} {code_span(commit.subject)} by {code_span(commit.author)}{link}"
