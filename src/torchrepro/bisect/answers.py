"""What a bisection says about each test. `bisect --json` prints these."""

import shlex
from collections.abc import Sequence

from msgspec import Struct

from torchrepro.bisect.points import Point, image
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.strategy import Answer, Verdict
from torchrepro.images.contents import inspect
from torchrepro.investigate.findings import PackageChange
from torchrepro.investigate.triage import package_changes
from torchrepro.model.testid import test_name
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.workspace.reproduce import command_line


class Observation(Struct, frozen=True):
    where: str
    exact: bool  # On binaries with that commit's own build inputs.
    failed: int
    passed: int
    untestable: int


class Finding(Struct, kw_only=True):
    test: str
    variant: str = ""
    verdict: Verdict
    commits: list[str] = []
    details: list[CommitInfo] = []
    good: str | None = None
    bad: str
    scope: str = ""
    posterior: float | None = None
    message: str = ""
    evidence: list[Observation] = []
    packages: list[PackageChange] = []
    notes: list[str] = []
    reproduce: str = ""


def _observation(prober: ImageProber, point: Point) -> Observation:
    commit_range = prober.commit_range
    python, binaries = commit_range.sha(point.python)[:12], commit_range.sha(point.binaries)[:12]
    low, high = sorted((point.python, point.binaries))
    is_exact = point.undone is None and not any(commit_range.native[low + 1 : high + 1])
    if point.undone is not None:
        where = f"{python} with {commit_range.sha(point.undone)[:12]} undone"
    elif point.built_like is not None:
        where = f"{python}, compiled" if point.python == point.binaries else f"{python}, on a compile of {binaries}"
    else:
        where = (
            f"{python}, its own image" if point.python == point.binaries else f"{python}, on the image of {binaries}"
        )
    tally = prober.seen(point)
    return Observation(where, is_exact, tally.bad, tally.good, tally.untestable)


def _moved_a_pin(prober: ImageProber, low: int, high: int) -> list[int]:
    pins = prober.context.config.platform.toolchain.from_commit
    moves = (
        at
        for at in range(low + 1, high + 1)
        for path in prober.commit_range.paths[at]
        if any(f"{path}/".startswith(f"{pin}/") for pin in pins)
    )
    return sorted(set(moves))


def finding_of(
    prober: ImageProber, category: str, answer: Answer, between: tuple[int, int], notes: Sequence[str] = ()
) -> Finding:
    commit_range, target, context = prober.commit_range, prober.target, prober.context
    positions, packages = list(answer.commits), []
    if answer.verdict == "environment":
        positions = _moved_a_pin(prober, *between)
        before, after = (
            inspect(context, end, end.id).packages if (end := prober.whole(at)) else None for at in between
        )
        packages = package_changes(before, after)
    # Looking at a good end that the search never needed would build it.
    good = [image(0)] if prober.bisection.stored_images.has_looked_for(prober.ends[0]) else []
    points = [
        point for point in dict.fromkeys([*good, *answer.evidence, image(commit_range.last)]) if prober.tried(point)
    ]
    failures = [tried for tried in prober.tried(image(commit_range.last)) if tried.result == "failed"]
    asserted = [f"The image {end.ref} is asserted to be of {end.sha[:12]}." for end in prober.ends if end.ref]
    # Not so if the file cannot even be imported.
    needs_file = prober.scope == "file" and target.can_run_alone and any(not tried.whole_file for tried in failures)
    order = ["It failed only with its file, so it may be order-dependent."] if needs_file else []
    finding = Finding(
        test=target.id,
        variant=target.variant,
        verdict=answer.verdict,
        commits=[commit_range.sha(position) for position in positions],
        details=[commit_range.commits[position] for position in positions],
        good=commit_range.sha(0),
        bad=commit_range.sha(-1),
        scope=prober.scope,
        posterior=answer.certainty,
        message=next(
            (tried.message for tried in failures if tried.signature == prober.expected),
            failures[0].message if failures else "",
        ),
        evidence=[_observation(prober, point) for point in points],
        packages=packages,
        notes=list(dict.fromkeys([*notes, *order, *asserted])),
    )
    if (run := prober.ends[1].run) and run.record.image.layer:  # Only its image has the suite's files.
        flags = context.options.words("platform", "registry", "config_dir")
        finding.reproduce = shlex.join(["torchrepro", "repro", run.record.id, *flags, "--test", target.id])
    elif prober.scope != "command":
        file, _, case = target.id.partition("::")
        keyword = ["-k", case.rpartition("::")[2].partition("[")[0]] if prober.scope == "alone" else []
        sha = finding.commits[-1] if finding.commits and answer.verdict != "environment" else finding.bad
        where = context.options.words("suite", "upstream", "engine", "config_dir")
        words = ["--platform", context.config.name, "--sha", sha, "--build", *where, "-i", test_name(file), *keyword]
        finding.reproduce = command_line(category, words)
    return finding
