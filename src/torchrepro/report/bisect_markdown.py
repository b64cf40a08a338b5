"""Write a bisection's findings as Markdown, to paste into an issue. A block is a paragraph, a list or a table."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.utils import canonicalize_name

from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.metric import Metric
from torchrepro.answers.packages import CulpritPackage
from torchrepro.report import metrics, wording
from torchrepro.report.markdown import as_prose, bullets, capped, code_block, code_span, table
from torchrepro.triage.result import PackageChange
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.text import first_line
from torchrepro.util.web import is_url
from torchrepro.workspace.context import Context

_MAX_COMMITS = 60
_MAX_PACKAGES = 100
_MAX_OTHER_PACKAGES = 10  # Beside those that are named as the cause.
_REMOTE_IMAGE = re.compile(r"(?!127\.)[\w-]+(\.[\w-]+)+(:\d+)?/.+")


def host_folders(context: Context) -> list[Path]:
    """List the folders of this host that a finding may mention, and that mean nothing to a reader elsewhere."""
    return [context.home.state, context.home.cache, context.workspace.cwd, Path.home()]


def findings_blocks(
    findings: Sequence[Finding], compiles: int, probes: int, folders: Sequence[Path] | None
) -> list[str]:
    """Write the findings, and then what they cost."""
    return [*answer_blocks(findings, folders), wording.cost(compiles, probes, findings)]


def answer_blocks(findings: Sequence[Finding], folders: Sequence[Path] | None) -> list[str]:
    """Write the findings for a reader elsewhere, with `folders` hidden. With None, write them for this host's user."""
    if folders is None:
        return list(_blocks(findings, is_for_this_host=True))
    names = [re.escape(str(folder)) for folder in folders if len(folder.parts) > 1]
    names.sort(key=len, reverse=True)
    local = re.compile(rf"(?<![\w./-])({'|'.join(names)})(?![\w.-])")
    return [local.sub("...", block) for block in _blocks(findings, is_for_this_host=False)]


def _blocks(findings: Sequence[Finding], is_for_this_host: bool) -> Iterator[str]:
    for finding in findings:
        yield from filter(None, _answer(finding))
        yield from package_blocks(finding)
        yield from filter(None, _evidence(finding))
        for lead, other in wording.further(finding):
            yield f"#### {as_prose(lead)}: {other.verdict}"
            yield from filter(None, _commits(other))
            yield from package_blocks(other)
            yield from filter(None, _evidence(replace(other, message="")))
        in_image = finding.reproduce if is_for_this_host else portable(finding.reproduce)
        for label, command in wording.ways_to_see_it(finding, in_image):
            yield label
            yield code_block(command)
        if finding.by_compiling:
            yield "To go on by compiling:"
            yield code_block(finding.by_compiling if is_for_this_host else portable(finding.by_compiling))
    for environment in dict.fromkeys(map(wording.environment_lines, findings)):
        if environment:
            yield "The environment of the bad end:"
            yield code_block(environment)


def _answer(finding: Finding) -> Iterator[str]:
    yield f"### {finding.verdict}: {code_span(finding.test)} {code_span(finding.variant)}".rstrip()
    if finding.metric:
        yield from _metric(finding.metric)
    if repository := wording.repository_of(finding):
        yield f"In {as_prose(repository)}."
    yield from _commits(finding)


def _commits(finding: Finding) -> Iterator[str]:
    yield wording.meaning(finding)
    yield wording.commits_heading(finding)
    yield bullets([_commit(commit) for commit in finding.details], _MAX_COMMITS)
    yield wording.which_end_has_it(finding)
    yield wording.releases(finding)
    good, bad = finding.good_night, finding.bad_night
    if good and bad:
        yield f"The nightly wheel of {bad.date} is bad ({code_span(bad.version)}), and that of {good.date} is good."
    if finding.comparison:
        yield f"What changed between them: {finding.comparison}"


def _metric(metric: Metric) -> Iterator[str]:
    pattern = "" if metrics.is_built_in(metric) else f"The metric is {code_span(metric.name)}. "
    yield pattern + metrics.overview(metric)
    if metric.steps:
        yield table(metrics.STEP_COLUMNS, metrics.step_rows(metric), numbers=range(2, len(metrics.STEP_COLUMNS)))


def _commit(commit: CommitInfo) -> str:
    link = f", {commit.pull_request}" if commit.pull_request else ""
    return f"{commit.sha} {code_span(commit.subject)} by {code_span(commit.author)}{link}"


def _evidence(finding: Finding) -> Iterator[str]:
    if finding.message:
        yield code_block(wording.error_of(finding))
    if finding.evidence:
        headings = (wording.place(finding), "Failed", "Passed", "Other")
        yield table(headings, map(_evidence_row, finding.evidence), numbers=(1, 2))
    yield wording.confidence(finding)
    yield from map(as_prose, finding.notes)


def _evidence_row(seen: Observation) -> tuple[object, ...]:
    where = as_prose(seen.where).replace("|", "/")
    return where, seen.failed, seen.passed, f"{seen.untestable} {seen.other}".rstrip()


def package_blocks(finding: Finding) -> Iterator[str]:
    """Name the packages that are to blame, and then how else the two images differ."""
    culprits = finding.culprit_packages
    if culprits:
        which = "version of this package" if len(culprits) == 1 else "versions of these packages"
        yield f"Going back to the good image's {which} fixes it:"
        yield bullets([_culprit_package(package) for package in culprits], _MAX_PACKAGES)
        if commands := _workaround(culprits):
            yield f"To work around it:\n\n{code_block(commands)}"
    if finding.remaining:
        remaining = _package_changes(finding.remaining, _MAX_PACKAGES)
        yield f"No swap of Python packages fixes it. These differences remain:\n\n{remaining}"
    names = [package.name for package in culprits] + [change.name for change in finding.remaining]
    named = set(map(canonicalize_name, names))
    others = [change for change in finding.packages if canonicalize_name(change.name) not in named]
    if others and named:
        yield f"The images also differ in:\n\n{_package_changes(others, _MAX_OTHER_PACKAGES)}"
    elif others:
        yield f"The {'two' if finding.versions else 'images'} differ in:\n\n{_package_changes(others, _MAX_PACKAGES)}"


def _package_changes(changes: Sequence[PackageChange], limit: int) -> str:
    return code_block("\n".join(capped([wording.package_change(change) for change in changes], limit)))


def _culprit_package(package: CulpritPackage) -> str:
    release = f", whose first bad release is {code_span(package.first_bad)}" if package.first_bad else ""
    return code_span(wording.package_change(package)) + release


def _workaround(culprits: Sequence[CulpritPackage]) -> str:
    """Give the pip commands that bring the good image's packages back. pip cannot tell two builds of one version."""
    if any(package.before == package.after for package in culprits):
        return ""
    versions = {package.name.removeprefix("pip:"): package.before for package in culprits}
    commands = {
        "pip uninstall --yes": [name for name, version in versions.items() if version is None],
        "pip install --no-deps": [f"{name}=={first_line(version)}" for name, version in versions.items() if version],
    }
    return "\n".join(f"{command} {shlex.join(words)}" for command, words in commands.items() if words)


def portable(line: str) -> str:
    """Drop the options that name something on this host. If that is the image, no command is left to give."""
    words, kept = shlex.split(line), []
    while words:
        word = words.pop(0)
        if not _names_this_host(word, words[0] if words else ""):
            kept.append(word)
        elif word == "--image":
            return ""
        else:
            del words[:1]  # The option's value.
    return shlex.join(kept)


def _names_this_host(flag: str, value: str) -> bool:
    if flag in ("--image", "--registry"):
        return not _REMOTE_IMAGE.fullmatch(value)
    if flag == "--upstream":
        return not is_url(value)
    return flag in ("--config-dir", "--engine", "--on", "--send-secret")
