"""Compare a run with those before it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from torchrepro.investigate.findings import KINDS, Cause, Earlier, PackageChange, Triage, TriagedTest
from torchrepro.investigate.known_failures import KnownFailure, load_known, reason_for
from torchrepro.investigate.lookup import find_runs
from torchrepro.investigate.signature import headline, signature
from torchrepro.model.record import MAX_LISTED, UNKNOWN_COMMIT, Case, Status
from torchrepro.model.run import Run
from torchrepro.model.testid import test_name
from torchrepro.store.history import earlier_runs
from torchrepro.util.errors import Conclusion, InfraError, TorchreproError, UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context

HISTORY_DEPTH = 7
_SUSPECTS = 5
_MAX_RANKED = 300
_EXECUTED = ("passed", "failed", "flaky")


def triage_runs(
    context: Context, runs: Sequence[Run], against: str | None, category: str | None
) -> list[tuple[Run, Triage | None]]:
    """None for a build."""
    baselines = None if against is None else find_runs(context.for_run(runs[0]), against, category)
    categories = {run.record.category for run in runs if not run.record.is_build}
    if baselines and categories and categories.isdisjoint(other.record.category for other in baselines):
        raise UsageError(f"{against} has no {' or '.join(sorted(categories))} run.", "Name a run of the same category.")
    return [(run, None if run.record.is_build else triage(context.for_run(run), run, baselines)) for run in runs]


def triage(context: Context, run: Run, baselines: Sequence[Run] | None = None) -> Triage:
    record = run.record
    result = Triage(
        run=record.id, platform=record.platform, category=record.category, sha=record.sha, conclusion=record.conclusion
    )
    earlier = _earlier(context, run, baselines, result.notes)
    compare(result, run, earlier, load_known(context.config))
    if record.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE):
        result.notes.append(f"This run ended in {record.conclusion}. {first_line(record.reason)}".strip())
    if not earlier:
        result.notes.append("There is no earlier run to compare with, so every failure counts as new.")
        return result
    before = earlier[0]
    result.against, result.against_sha = before.record.id, before.record.sha
    if record.image.toolchain and before.record.image.toolchain:
        result.toolchain_changed = record.image.toolchain != before.record.image.toolchain
    result.packages = package_changes(before.packages(), run.packages())
    last_runs = {next((e.run for e in finding.history if e.status in _EXECUTED), None) for finding in result.new}
    since = next((past.record for past in reversed(earlier) if past.record.id in last_runs), before.record)
    if since is not before.record:
        result.notes.append(f"A new failure last ran at {since.sha[:12]}, so the commits are listed from there.")
    if since.sha != record.sha and UNKNOWN_COMMIT not in (since.sha, record.sha):
        try:
            ends = [context.mirror.resolve(sha) for sha in (since.sha, record.sha)]
            result.commits = context.mirror.log(f"--max-count={MAX_LISTED}", "..".join(ends))
            if context.mirror.git.attempt("merge-base", "--is-ancestor", *ends).code == 1:
                result.notes.append(f"The run before is of {since.sha[:12]}, which is not an ancestor of this commit.")
            if result.new and result.commits:
                _add_suspects(context, result, *ends)
        except TorchreproError as error:
            result.notes.append(f"The commits in between are not all known. {first_line(error.cause)} {error.fix}")
    return result


def _add_suspects(context: Context, result: Triage, old: str, new: str) -> None:
    from torchrepro.testing.delta import suspicion

    commits = [commit.sha for commit in result.commits[:_MAX_RANKED]]
    paths = {commit: list(diff) for commit, diff in context.mirror.diffs(f"{old}..{new}").items()}
    chances = dict(zip(commits, suspicion(context, new, [paths.get(commit, []) for commit in commits]), strict=True))
    for finding in result.new:
        test = test_name(finding.id.partition("::")[0])
        tied = [commit for commit in commits if chances[commit].get(test, 0.0) > 0]
        finding.suspects = sorted(tied, key=lambda commit: -chances[commit][test])[:_SUSPECTS]


def _earlier(context: Context, run: Run, baselines: Sequence[Run] | None, notes: list[str]) -> list[Run]:
    record = run.record
    if baselines is not None:
        return [other for other in baselines if other.record.category == record.category][:1]
    found: list[Run] = []
    try:
        found.extend(islice(earlier_runs(context, run), HISTORY_DEPTH))
    except InfraError as error:
        if not run.is_own:
            raise
        notes.append(f"Only this host's runs were compared. {first_line(error.cause)}")
        found = list(islice(earlier_runs(context.without_registry(), run), HISTORY_DEPTH))
    return found


def _statuses(run: Run, wanted: set[str] | None = None) -> dict[str, Status]:
    return {case.key: case.status for case in run.results() if wanted is None or case.key in wanted}


def compare(result: Triage, run: Run, earlier: Sequence[Run], known: Sequence[KnownFailure]) -> None:
    """Sort the run's cases into `result`. Absent tests are never fixed."""
    now = _statuses(run)
    troubled = {key for key, status in now.items() if status in ("failed", "flaky")}
    pasts = [_statuses(past, troubled) for past in earlier] if troubled else []
    result.totals = dict.fromkeys(KINDS, 0)
    causes: dict[str, list[Case]] = defaultdict(list)

    def add(kind: str, case: Case) -> None:
        result.totals[kind] += 1
        if result.totals[kind] <= MAX_LISTED:
            history = [
                Earlier(past.record.id, past.record.sha, past.record.started, statuses.get(case.key, "not-run"))
                for past, statuses in zip(earlier, pasts, strict=False)
            ]
            finding = TriagedTest(id=case.id, category=result.category, variant=case.variant, message=case.message)
            finding.known, finding.history = reason_for(case, known), history if case.key in troubled else []
            getattr(result, kind).append(finding)
            if kind in ("new", "still_failing"):
                causes[signature(case)].append(case)

    for case in run.results() if troubled else ():
        if case.key in troubled:
            # Tiers differ from night to night, so the run before may not be the last that ran this test.
            last = next((past[case.key] for past in pasts if past.get(case.key) in _EXECUTED), None)
            if case.status == "failed":
                add("still_failing" if last == "failed" else "new", case)
            elif case.passed_alone or last != "flaky":
                add("possibly_order_dependent" if case.passed_alone else "newly_flaky", case)
    if earlier:
        steps = [step for step in run.record.steps if step.kind == "tests"]
        files_run = {key.partition("::")[0] for key in now}
        troubled_files = {step.test for step in steps if step.outcome != "passed" or "-k" in step.argv}
        passing_files = {file for file in files_run if test_name(file) not in troubled_files}
        for case in chain(_failures_first(earlier[0]), _failed_when_last_run(earlier, now)):
            status = now.get(case.key, "passed" if case.id in passing_files else None)
            if case.status == "failed" and status == "passed":
                add("fixed", case)
            elif status in (None, "skipped") and not run.record.filtered and case.id not in files_run:
                add("no_longer_run", case)
    by_size = sorted(causes.values(), key=len, reverse=True)
    result.causes = [Cause(headline(cases[0].message), [case.id for case in cases]) for cases in by_size]


def _failed_when_last_run(earlier: Sequence[Run], now: dict[str, Status]) -> Iterator[Case]:
    """Tests that pass now, and that the run before left out."""
    waiting = {case.key for past in earlier[1:] for case in past.record.failures if now.get(case.key) == "passed"}
    for number, past in enumerate(earlier):
        for case in past.results() if waiting else ():
            if case.key in waiting and case.status in _EXECUTED:
                waiting.remove(case.key)
                yield from [case] if number and case.status == "failed" else []


def _failures_first(run: Run) -> Iterator[Case]:
    def having(statuses: Iterable[Status]) -> Iterator[Case]:
        return (case for case in run.results() if case.status in statuses)

    return chain(having(("failed",)) if run.record.counts.failed else (), having(("passed", "flaky")))


def package_changes(before: dict[str, str] | None, after: dict[str, str] | None) -> list[PackageChange]:
    """torch itself is left out: its version names the commit."""
    if before is None or after is None:
        return []
    names = sorted((before.keys() | after.keys()) - {"pip:torch"})
    return [
        PackageChange(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)
    ]
