"""Put a search's answer in words and commits, with its evidence."""

from collections.abc import Iterator, Sequence

from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.packages import PackageAnswer
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.bisect.commits.points import image
from torchrepro.bisect.failure.prober import ImageProber
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.bisect.oracle import ImageOracle
from torchrepro.bisect.questions import Question
from torchrepro.bisect.view import describe
from torchrepro.images.contents import inspect
from torchrepro.model.testid import TestId
from torchrepro.probe.journal import Tried
from torchrepro.probe.trials import SKIPPED
from torchrepro.triage.triage import package_changes
from torchrepro.util.units import plural
from torchrepro.workspace.reproduce import command_line, line_of


def _moved_a_pin(prober: ImageProber, low: int, high: int) -> list[int]:
    pins = prober.context.config.platform.toolchain.from_commit
    moves = (
        at
        for at in range(low + 1, high + 1)
        for path in prober.commit_range.paths[at]
        if any(f"{path}/".startswith(f"{pin}/") for pin in pins)
    )
    return sorted(set(moves))


def _observation(oracle: ImageOracle, where: str, is_exact: bool, runs: Sequence[Tried]) -> Observation:
    results = [oracle.describe(tried) for tried in runs]
    others = [result for result in results if result not in ("failed", "passed")]
    counts = results.count("failed"), results.count("passed"), len(others)
    return Observation(where, is_exact, *counts, ", ".join(dict.fromkeys(others)))


def _evidence(prober: ImageProber, answer: Answer, blamed: PackageAnswer) -> Iterator[Observation]:
    # Looking at a good end that the search never needed would build it.
    good_end, bad_end = prober.images.ends
    good = [image(0)] if good_end != bad_end and prober.bisection.stored_images.has_looked_for(good_end) else []
    points = (*good, *answer.evidence, image(prober.commit_range.last))
    for where, point in {describe(prober.commit_range, point): point for point in points}.items():
        low, high = sorted((point.python, point.binaries))
        is_exact = point.undone is None and not any(prober.native[low + 1 : high + 1])
        if runs := prober.tried(point):
            yield _observation(prober.oracle, where, is_exact, runs)
    for where, key in blamed.runs.items():
        yield _observation(prober.oracle, where, False, prober.oracle.tried(key))


def _verdict(prober: ImageProber, answer: Answer) -> Verdict:
    """Say what the commit did. Where the search takes the commit away, that is the opposite of what it saw."""
    info = VERDICTS[answer.verdict]
    if not (info.names_commit and info.is_proved):
        return answer.verdict
    seen = _kind_of_change(prober, answer)
    if prober.commit_range.is_taken_away(answer.commits[0]):
        return VERDICTS[seen].opposite or seen
    return seen


def _kind_of_change(prober: ImageProber, answer: Answer) -> Verdict:
    """On the way from the good end to the bad one."""
    before = prober.tried(answer.evidence[0])
    if answer.verdict == "new-test":
        return "unskipped" if any(tried.signature == SKIPPED for tried in before) else "new-test"
    if prober.oracle.sought:
        return "skipped" if prober.oracle.sought[1] == SKIPPED else "removed"
    return "culprit" if any(tried.result == "passed" for tried in before) else "changed-failure"


def _message(prober: ImageProber) -> str:
    """Of the bad end: the failure that was searched for, or else whatever kept it from passing."""
    runs = [tried for tried in prober.tried(image(prober.commit_range.last)) if tried.result != "passed"]
    return min(runs, key=lambda tried: tried.signature != prober.oracle.expected).message if runs else ""


def _notes(prober: ImageProber, answer: Answer) -> Iterator[str]:
    commits = prober.commit_range
    if answer.verdict == "range" and 0 < (back := sum(map(commits.is_taken_away, answer.commits))) < len(
        answer.commits
    ):
        yield f"Only the good end has the first {plural(back, 'commit')}, so the cause may also be a fix that is there."
    failures = [tried for tried in prober.tried(image(prober.commit_range.last)) if tried.result == "failed"]
    # Not so if the file cannot even be imported.
    if prober.scope == "file" and prober.target.can_run_alone and any(not tried.whole_file for tried in failures):
        yield "It failed only with its file, so it may be order-dependent. `repro` finds the test that pollutes it."
    for position, name in prober.renames:
        sha = commits.change(position).sha[:12]
        yield (
            f"Since {sha} the test is {name}."
            if commits.is_taken_away(position)
            else f"Before {sha} the test was {name}."
        )
    yield from (f"The image {end.ref} is asserted to be of {end.sha[:12]}." for end in prober.images.ends if end.ref)


def _reproduce(prober: ImageProber, category: str, answer: Answer) -> str:
    """At the named commit if the search had to compile anyway, and otherwise on the bad end's image."""
    context, bad = prober.context, prober.images.ends[1]
    if bad.run and bad.run.record.image.layer:  # Only its image has the suite's files.
        flags = context.options.words("platform", "registry", "config_dir", "env", "on", "send_secret")
        return line_of("repro", bad.run.record.id, *flags, "--test", prober.target.id)
    if prober.scope == "command":
        return ""
    compiles = answer.commits and any(point.is_compiled for point in answer.evidence)
    position = answer.commits[-1] if compiles else prober.commit_range.last
    night = prober.images.night(position) if context.config.platform.wheel else None  # Two can share a commit.
    installs = night and not (bad.ref or context.registry)  # A reader has nowhere to pull its image from.
    how = ["--build"] if compiles or installs else ["--image", bad.ref] if bad.ref else []
    test = TestId.parse(prober.target_at(position).id)
    keyword = ["-k", test.function] if prober.scope == "alone" else []
    where = context.options.words("suite", "upstream", "registry", "engine", "config_dir", "env", "on", "send_secret")
    words = ["--platform", context.config.name, "--sha", night.date if night else prober.commit_range.sha(position)]
    words += [*how, *where]
    return command_line(category, [*words, "-i", test.module, *keyword])


def finding_of(
    prober: ImageProber, question: Question, answer: Answer, between: tuple[int, int], blamed: PackageAnswer
) -> Finding:
    """`between` has the two images that the search was narrowed to."""
    commit_range, images = prober.commit_range, prober.images
    positions, packages = list(answer.commits), []
    if answer.verdict == "environment":
        positions = _moved_a_pin(prober, *between)
        before, after = (
            inspect(prober.context, end, end.id).packages if (end := images.whole(at)) else None for at in between
        )
        packages = package_changes(before, after)
    details = [commit_range.change(position) for position in positions]
    is_placed = answer.verdict == "environment" or (bool(positions) and VERDICTS[answer.verdict].is_answer)
    good_night, bad_night = map(images.night, between) if is_placed else (None, None)
    return Finding(
        test=prober.target.id,
        variant=prober.target.variant,
        verdict=_verdict(prober, answer),
        commits=[commit.sha for commit in details],
        details=details,
        good=commit_range.sha(0),
        bad=commit_range.sha(-1),
        backwards=bool(positions) and all(map(commit_range.is_taken_away, positions)),
        good_night=good_night,
        bad_night=bad_night,
        scope=prober.scope,
        posterior=answer.certainty,
        message=_message(prober),
        evidence=list(_evidence(prober, answer, blamed)),
        packages=packages,
        culprit_packages=blamed.culprits,
        remaining=blamed.remaining,
        notes=[*blamed.notes, *_notes(prober, answer), *(images.nights_passed_over(*between) if is_placed else ())],
        reproduce=_reproduce(prober, question.category, answer),
    )
