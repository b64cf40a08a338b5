"""Triage a run: sort its failures into new and old, and list the packages and commits that changed."""

from collections.abc import Sequence
from itertools import chain

from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import BUILD, CHECK, MAX_LISTED, UNKNOWN_COMMIT, Case
from torchrepro.model.run import Run
from torchrepro.model.testid import TestId
from torchrepro.results.build_failure import error_line
from torchrepro.results.status import EXECUTED
from torchrepro.runner.conclusion import brief_reason
from torchrepro.store.lookup import find_runs
from torchrepro.triage.broken_build import BuildStreak, failure_of, is_broken_build, toolchain_of
from torchrepro.triage.causes import group_by_cause
from torchrepro.triage.compare import Comparison
from torchrepro.triage.known_failures import KnownFailure, entry_for, load_known
from torchrepro.triage.result import KINDS, PackageChange, Triage, TriagedTest
from torchrepro.triage.stale import describe_stale, stale_entries
from torchrepro.triage.timeline import Timeline
from torchrepro.util.errors import Conclusion, InfraError, TorchreproError, UsageError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

_SUSPECTS = 5  # For each new failure.
_MAX_RANKED = 300  # Commits.
_OWN_CHANGES = (PartialReason.PATCHED, PartialReason.EDITED, PartialReason.EXTRA_ENV)


def triage_runs(
    context: Context, runs: Sequence[Run], against: str | None, category: str | None, with_suspects: bool = True
) -> list[tuple[Run, Triage | None]]:
    """Triage each run, against the runs that `against` names or else its baselines.

    A build gets None, unless it failed.
    """
    given = None if against is None else find_runs(context.for_run(runs[0]), against, category)
    categories = {run.record.category for run in runs if not run.record.is_build}
    if given and categories and categories.isdisjoint(other.record.category for other in given):
        raise UsageError(f"{against} has no {' or '.join(sorted(categories))} run.", "Name a run of the same category.")

    def of(run: Run) -> Triage | None:
        if is_broken_build(run.record):
            return _triage_build(context.for_run(run), run, given)
        return None if run.record.is_build else triage(context.for_run(run), run, given, with_suspects)

    return [(run, of(run)) for run in runs]


def _triage_build(context: Context, run: Run, given: Sequence[Run] | None) -> Triage:
    """Triage a failed build against the last that succeeded. Its suspects changed the files that its error names."""
    record, failure = run.record, failure_of(run)
    result = Triage(
        run=record.id, platform=record.platform, category=BUILD, sha=record.sha, conclusion=record.conclusion
    )
    result.build_error, result.build_target = failure.error, failure.part.target
    result.notes += _own_changes(run)
    entry = TriagedTest(id=BUILD, category=BUILD, message=error_line(failure.error))
    streak = BuildStreak(run, given[0] if given else None)
    try:
        streak = streak if given else BuildStreak.of(context, run)
        if streak.last_good:
            _add_changes(context, result, run, [streak.last_good])
            result.packages, toolchains = [], {toolchain_of(run), toolchain_of(streak.last_good)}
            result.toolchain_changed = None if None in toolchains else len(toolchains) > 1
        diffs = context.mirror.diffs(f"{result.since_sha}..{record.sha}") if result.commits else {}
        entry.suspects = [commit for commit, diff in diffs.items() if failure.named_among(diff)][:_SUSPECTS]
    except TorchreproError as error:  # The error is worth showing even so.
        result.notes.append(f"It was not compared with earlier builds. {first_line(error.cause)}")
    kind = "new" if streak.first is run else "still_failing"
    getattr(result, kind).append(entry)
    result.totals = dict.fromkeys(KINDS, 0) | {kind: 1}
    return result


def triage(context: Context, run: Run, given: Sequence[Run] | None = None, with_suspects: bool = True) -> Triage:
    """Triage one run, against the run of its category in `given` or else its baselines."""
    record = run.record
    result = Triage(
        run=record.id, platform=record.platform, category=record.category, sha=record.sha, conclusion=record.conclusion
    )
    result.notes += _own_changes(run)
    given = [] if given is None and record.category == CHECK else given  # An earlier one was of any other script.
    timeline = _timeline(context, run, given, result.notes)
    earlier = list(timeline.nights())
    known = load_known(context.config)
    comparison = Comparison(run, timeline)
    _list_tests(result, comparison, known)
    changed = comparison.failed_otherwise()
    if changed:
        result.notes.append(f"Among the new failures, {plural(changed, 'test')} failed before in another way.")
    result.stale_known = stale_entries(known, run, timeline if given is None else Timeline.before(context, run))
    result.notes += [describe_stale(entry, record.category) for entry in result.stale_known]
    if record.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE):
        result.notes.append(f"This run is incomplete. {brief_reason(record.reason)}".strip())
    if not (earlier or run.is_missing):
        counted = ", so every failure counts as new" if result.new else ""
        result.notes.append(f"There is no earlier run to compare with{counted}.")
    if not earlier:
        return result
    _add_changes(context, result, run, earlier)
    if with_suspects:
        add_suspects(context, result)
    return result


def _add_changes(context: Context, result: Triage, run: Run, earlier: Sequence[Run]) -> None:
    """Add what changed since the baseline: the toolchain, the packages and the commits."""
    record, before = run.record, earlier[0]
    result.against, result.against_sha = before.record.id, before.record.sha
    if record.image.toolchain and before.record.image.toolchain:
        result.toolchain_changed = record.image.toolchain != before.record.image.toolchain
    result.packages = package_changes(before.packages(), run.packages())
    result.notes += _own_changes(before)
    # A new failure may have begun before the baseline, if that did not run its test.
    last_runs = {next((e.run for e in finding.history if e.status in EXECUTED), None) for finding in result.new}
    since = next((past.record for past in reversed(earlier) if past.record.id in last_runs), before.record)
    result.since_sha = since.sha
    if since is not before.record:
        result.notes.append(f"A new failure last ran at {since.sha[:12]}, so the commits are listed from there.")
    if since.sha != record.sha and UNKNOWN_COMMIT not in (since.sha, record.sha):
        try:
            ends = [context.mirror.resolve(sha) for sha in (since.sha, record.sha)]
            result.commits = context.mirror.log(f"--max-count={MAX_LISTED}", "..".join(ends))
            if context.mirror.git.attempt("merge-base", "--is-ancestor", *ends).code == 1:
                result.notes.append(f"The run before is of {since.sha[:12]}, which is not an ancestor of this commit.")
        except TorchreproError as error:
            result.notes.append(f"The commits in between are not all known. {first_line(error.cause)} {error.fix}")


def _own_changes(run: Run) -> list[str]:
    """Point out what the user changed for a run, so that its results are not put down to the commit."""
    reasons = [reason for reason in run.provenance.why_partial() if reason in _OWN_CHANGES]
    return [f"Run {run.record.id} {' and '.join(reasons)}, which may be why it passes or fails."] if reasons else []


def add_suspects(context: Context, result: Triage) -> None:
    """Rank the commits in between for each new failure. This is slow, as it indexes the commit's whole tree."""
    if not (result.new and result.commits and result.since_sha) or result.category == BUILD:
        return
    from torchrepro.testing.delta import suspicion

    commits = [commit.sha for commit in result.commits[:_MAX_RANKED]]
    try:
        old, new = (context.mirror.resolve(sha) for sha in (result.since_sha, result.sha))
        diffs = context.mirror.diffs(f"{old}..{new}")
        ranked = suspicion(context, new, [list(diffs.get(commit, ())) for commit in commits])
    except TorchreproError as error:
        result.notes.append(f"The commits could not be ranked. {first_line(error.cause)} {error.fix}")
        return
    chances = dict(zip(commits, ranked, strict=True))
    for finding in result.new:
        test = TestId.parse(finding.id).module
        tied = [commit for commit in commits if chances[commit].get(test, 0.0) > 0]
        finding.suspects = sorted(tied, key=lambda commit: -chances[commit][test])[:_SUSPECTS]


def _timeline(context: Context, run: Run, given: Sequence[Run] | None, notes: list[str]) -> Timeline:
    """Open the nights to compare with. If the registry is down, this host's run is compared with this host's."""
    if run.is_missing:
        return Timeline(run, [])
    if given is not None:
        return Timeline(run, [other for other in given if other.record.category == run.record.category][:1])
    timeline = Timeline.before(context, run)
    try:
        list(timeline.nights())
    except InfraError as error:
        if not (run.is_own or run.sent_with):
            raise
        notes.append(f"Only this host's runs were compared. {first_line(error.cause)}")
        return Timeline.before(context.without_registry(), run)
    return timeline


def tests_that_are(context: Context, run: Run, *kinds: str) -> set[str]:
    """Find the keys of all the failed or flaky tests of these kinds, however many there are."""
    comparison = Comparison(run, _timeline(context, run, None, []))
    return {case.key for kind, case in comparison.troubled() if kind in kinds}


def _list_tests(result: Triage, comparison: Comparison, known: Sequence[KnownFailure]) -> None:
    """Fill in the lists of tests, their totals and the causes."""
    result.totals = dict.fromkeys(KINDS, 0)
    failures: list[Case] = []
    for kind, case in chain(comparison.troubled(), comparison.gone()):
        result.totals[kind] += 1
        if kind in ("new", "still_failing"):
            failures.append(case)
        if result.totals[kind] > MAX_LISTED:
            continue
        test = TriagedTest(id=case.id, category=result.category, variant=case.variant, message=case.message)
        test.history = comparison.history(case)
        entry = entry_for(case, known)
        if entry:
            test.known, test.issue = entry.reason, entry.issue
        getattr(result, kind).append(test)
    result.causes = group_by_cause(failures)


def package_changes(before: dict[str, str] | None, after: dict[str, str] | None) -> list[PackageChange]:
    """List the packages that differ between two images. torch is left out, as its version names the commit."""
    if before is None or after is None:
        return []
    names = sorted((before.keys() | after.keys()) - {"pip:torch"})
    return [
        PackageChange(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)
    ]
