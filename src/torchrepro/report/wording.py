"""The sentences about a bisection's finding, which its Markdown, its page and the terminal share."""

from collections.abc import Sequence

from packaging.version import Version

from torchrepro.answers.findings import PROJECT, PYTORCH, Finding
from torchrepro.answers.packages import CulpritPackage
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.model.record import BUILD
from torchrepro.model.testid import EXTERNAL
from torchrepro.results.signature import headline
from torchrepro.triage.result import PackageChange
from torchrepro.util.text import first_line
from torchrepro.util.units import plural

_GRADUAL = "No single commit stands out. The change is spread over these:"


def meaning(finding: Finding) -> str:
    """Say what the verdict means. Where it names commits, the sentence leads to their list."""
    info = VERDICTS[finding.verdict]
    if finding.verdict == "range" and finding.bad_version and not finding.commits:
        has_passed = finding.metric or any(one.passed for one in finding.evidence if one.where == finding.good_version)
        how = "is good" if has_passed else "fails in another way"
        return first_line(f"It {how} on torch {finding.good_version}, and is bad on {finding.bad_version}.", 500)
    if finding.metric:
        ranges = [step for step in finding.metric.steps if step.verdict == "range"]
        if finding.verdict == "range" and all(step.is_gradual for step in ranges):
            return _GRADUAL
        commits = "each of these commits" if len(finding.commits) > 1 else "this commit"
        return info.sentence_for_metric.format(commits=commits)
    sentence = info.sentence_backwards if finding.backwards and info.sentence_backwards else info.sentence
    # Undoing a suspect may only bring an older error back. That run is the one piece of evidence that is not exact.
    is_fixed = all(seen.passed for seen in finding.evidence if not seen.exact)
    return sentence.format(effect="fixes it" if is_fixed else "changes how it fails")


def repository_of(finding: Finding) -> str:
    """Say whose commits a finding names, unless it goes without saying."""
    if finding.repository == PYTORCH:
        return "PyTorch" if finding.test.startswith(EXTERNAL) and finding.commits else ""
    return "your project" if finding.repository == PROJECT else first_line(finding.repository)


def further(finding: Finding) -> list[tuple[str, Finding]]:
    """List the findings that belong to this one, each after the words that lead to it."""
    found = []
    for lead, other in (("Inside", finding.inside), ("Together with", finding.together_with)):
        if other:
            where = "the merged branch" if other.repository == finding.repository else repository_of(other)
            found += [(f"{lead} {where or 'PyTorch'}", other), *further(other)]
    return found


def in_one_line(lead: str, finding: Finding) -> str:
    """Sum up one of those."""
    info = VERDICTS[finding.verdict]
    if info.names_commit and finding.details:
        commit = finding.details[0]
        return first_line(f"{lead}, the {finding.verdict} is {commit.sha[:12]} {commit.subject}", 400)
    among = f"one of {plural(len(finding.commits), 'commit')}" if finding.commits else finding.bad_version or "unknown"
    return first_line(f"{lead}, the cause is {among}.", 400)


def releases(finding: Finding) -> str:
    """Name the releases on each side of the change, if the search found some."""
    good, bad = finding.good_release, finding.bad_release
    if not (good and bad):
        return ""
    if any(".dev" not in version for version in finding.untested):
        return f"The release {good} is good and {bad} is bad. Those between them say nothing."
    if Version(good) > Version(bad):
        return f"The first fixed release is {good}, and the last bad one {bad}."
    return f"The first bad release is {bad}, and the last good one {good}."


def commits_heading(finding: Finding) -> str:
    """Introduce the finding's commits, where `meaning` does not. Otherwise return nothing."""
    return VERDICTS[finding.verdict].commits_heading if finding.details else ""


def which_end_has_it(finding: Finding) -> str:
    """Point out that the bad end lacks the commits, if it does. An unproved verdict's own sentence says so."""
    if not (finding.backwards and VERDICTS[finding.verdict].is_proved):
        return ""
    if len(finding.commits) > 1:
        return "The good end has those commits, and the bad end lacks them."
    return "The good end has that commit, and the bad end lacks it."


def place(finding: Finding) -> str:
    """Head the first column of the evidence."""
    return "Version" if finding.versions else "Commit"


def confidence(finding: Finding) -> str:
    """Say how sure the search is of its answer. It never claims certainty."""
    return "" if finding.posterior is None else f"Confidence: {min(finding.posterior, 0.999):.3f}"


def ways_to_see_it(finding: Finding, in_image: str) -> list[tuple[str, str]]:
    """List the commands that show the failure, each after its label. `in_image` is the one that uses torchrepro."""
    ways = []
    if finding.command:
        checkout = "the test's repository" if finding.test.startswith(EXTERNAL) else "PyTorch"
        label = "To see it:" if finding.scope == "command" else f"To see it, in a checkout of {checkout}:"
        ways.append((label, finding.command))
    if in_image and finding.scope == BUILD:
        ways.append(("To build it as CI does:", in_image))
    elif in_image:
        ways.append(("Or in its image:" if ways else "To see it in its image:", in_image))
    return ways


def environment_lines(finding: Finding) -> str:
    return "\n".join(first_line(f"{name}: {value}") for name, value in finding.environment.items())


def package_change(change: PackageChange | CulpritPackage) -> str:
    return first_line(f"{change.name}: {change.before or 'absent'} -> {change.after or 'absent'}")


def error_of(finding: Finding) -> str:
    """Return the error to quote. A test's is cut down to its headline."""
    return finding.message if finding.scope in ("command", BUILD) else headline(finding.message)


def cost(compiles: int, probes: int, findings: Sequence[Finding] = ()) -> str:
    """Say how much work a bisection took."""
    if findings and findings[0].scope == BUILD:
        return f"This took {plural(probes, 'run')} of the build."
    compiled = f"{plural(compiles, 'compile')} and " if compiles else ""
    return f"This took {compiled}{plural(probes, 'test run')}."
