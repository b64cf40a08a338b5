"""Put what a search between versions has proved into a finding."""

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.bug_report import plain_command
from torchrepro.bisect.versions.failure import Pair
from torchrepro.bisect.versions.search import VersionSearch
from torchrepro.bisect.versions.shelf import Stop
from torchrepro.triage.result import PackageChange
from torchrepro.triage.triage import package_changes


def _package_changes(search: VersionSearch, pair: Pair) -> list[PackageChange]:
    """List what else differs between two versions, since one of those packages may be the cause."""

    def versions(stop: Stop) -> dict[str, str]:
        return search.shelf.versions(stop) | {"Python": search.shelf.torch(stop).python}

    changes = package_changes(*map(versions, pair))
    uses_gpu = search.target.step.needs.max_gpus
    return [change for change in changes if uses_gpu or not change.name.startswith(("nvidia-", "cuda-"))]


def _of_versions(search: VersionSearch) -> Finding:
    good, bad = search.pair or (search.good, search.bad)
    finding = Finding(
        test=search.target.id,
        verdict=("environment" if search.is_package else "range") if search.pair else search.stages.verdict,
        good=(search.shelf.commit(good) or str(good.version)) if good else None,
        bad=search.shelf.commit(bad) or str(bad.version),
        scope=search.target.narrowest_scope,
        packages=_package_changes(search, search.pair) if search.pair else [],
    )
    search.stages.fill_in(finding, search.bad, search.pair)
    return finding


def _with_commits(of_versions: Finding, finding: Finding, pair: Pair) -> Finding:
    """Let the finding of the commits lead, and keep what only the earlier stages saw."""
    finding.evidence = [*of_versions.evidence, *finding.evidence]
    steps = of_versions.metric.steps if of_versions.metric else ()
    others = [step.sides for step in steps if step.sides != (pair[0].label, pair[1].label)]
    finding.notes += [f"It also changes from {before} to {after}." for before, after in others]
    return finding


def _place(search: VersionSearch, finding: Finding, pair: Pair, releases: Pair) -> None:
    good, bad = pair
    finding.good_version, finding.bad_version = good.label, bad.label
    if search.is_package:
        finding.good_night, finding.bad_night = (stop.night for stop in search.nights or pair)
        return
    if search.stages.has_passed(releases[0]) and releases[0].release != releases[1].release:
        finding.good_release, finding.bad_release = (stop.release for stop in releases)
    if search.stages.has_passed(good):
        finding.good_night, finding.bad_night = good.night, bad.night
    if search.doubted and not VERDICTS[finding.verdict].names_commit:
        finding.notes.append(f"These packages differ too, and are not ruled out: {', '.join(search.doubted)}.")
    finding.untested = [stop.label for stop in search.untested]
    if not VERDICTS[finding.verdict].is_proved and finding.good != finding.bad:
        finding.comparison, finding.by_compiling = search.commits.link, search.commits.by_compiling


def finding_of(search: VersionSearch) -> Finding:
    shelf, stages, finding = search.shelf, search.stages, _of_versions(search)
    if search.pair and search.releases:
        finding = _with_commits(finding, search.of_commits, search.pair) if search.of_commits else finding
        _place(search, finding, search.pair, search.releases)
    reasons = {stop: stages.why_untested(stop) for stop in search.untested} | shelf.skipped
    skips = [f"{stop.label} was skipped. {why}" for stop, why in reasons.items()]
    finding.notes = list(dict.fromkeys([*stages.notes, *skips, *finding.notes, *search.notes]))
    finding.versions, finding.unfinished = [stop.label for stop in shelf.installed], search.bisection.budget.ran_out
    is_script = bool(search.request.options.script)
    finding.command = plain_command(search.target, finding.scope, shelf.context.options.env, is_script)
    torch, host = shelf.torch(search.bad), search.bisection.recorder.record.host
    facts = {"torch": torch.version, "Python": torch.python, "GPU": ", ".join(host.gpus), "Driver": host.driver}
    finding.environment = {name: value for name, value in (facts | {"CPU": host.cpu}).items() if value}
    finding.next_command = search.request.the_other_way_round() if stages.is_reversed else ""
    return finding
