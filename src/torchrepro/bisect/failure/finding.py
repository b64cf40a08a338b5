"""Put a search's answer in words and commits, with its evidence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf

from torchrepro.answers.findings import PYTORCH, Finding, Observation
from torchrepro.answers.packages import PackageAnswer
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.points import Point, image
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.bisect.judge import Judge
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.questions import Question
from torchrepro.bisect.view import describe
from torchrepro.model.testid import TestId
from torchrepro.probe.trials import SKIPPED, Trial
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import command_line, line_of

_MAX_NAMED = 5


def lacks_compiles(prober: ImageProber, inside: Sequence[Point]) -> bool:
    """Whether a compile that was not allowed could narrow a range."""
    return any(prober.cost(point) == inf and not prober.seen(point).is_untestable for point in inside)


def obstacles(prober: ImageProber, inside: Sequence[Point]) -> list[str]:
    """Give a sentence for each reason why points inside a range cannot be tested."""
    reasons = defaultdict(list)
    for point in inside:
        seen = prober.seen(point)
        if seen.is_untestable or (seen.runs and not seen.telling):
            reasons[_why_untestable(prober, point)].append(prober.commit_range.sha(point.python)[:12])
    return [
        f"{reason} {_some(commits)}, so the search cannot judge the test there." for reason, commits in reasons.items()
    ]


def _why_untestable(prober: ImageProber, point: Point) -> str:
    if trials := prober.trials(point):
        result = prober.judge.describe(trials[-1])
        return f"It {result} at" if result.startswith("failed") else f"It was {result} at"
    if prober.images.lacks_patches(point):
        return "--patch does not apply to"
    if point.is_compiled and prober.images.is_out_of_reach(point):
        return "It does not build at" if prober.history else "PyTorch does not compile at"
    return "There is no usable image of"


def _some(commits: Sequence[str]) -> str:
    more = len(commits) - _MAX_NAMED
    return ", ".join(commits[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _moved_a_pin(prober: ImageProber, low: int, high: int) -> list[int]:
    """List the commits that changed a file from which the toolchain is built."""
    pins = prober.context.config.platform.toolchain.from_commit
    moves = (
        at
        for at in range(low + 1, high + 1)
        for path in prober.commit_range.paths[at]
        if any(f"{path}/".startswith(f"{pin}/") for pin in pins)
    )
    return sorted(set(moves))


def observation(judge: Judge, where: str, is_exact: bool, trials: Sequence[Trial]) -> Observation:
    results = [judge.describe(trial) for trial in trials]
    others = [result for result in results if result not in ("failed", "passed")]
    counts = results.count("failed"), results.count("passed"), len(others)
    return Observation(where, is_exact, *counts, ", ".join(dict.fromkeys(others)))


def _passes_without_culprit(prober: ImageProber, answer: Answer) -> list[Point]:
    """List the points at which undoing the culprit on the bad end showed that its break lasts."""
    if answer.verdict != "culprit":
        return []
    culprit, last = answer.commits[0], prober.commit_range.last
    points = [Point(last, last, undone=culprit)]
    if prober.native[culprit] and prober.may_revert(culprit, last):
        points.append(Point(last, last, built_like=last, reverted=culprit))
    return [point for point in points if any(trial.result == "passed" for trial in prober.trials(point))]


def _evidence(prober: ImageProber, answer: Answer, blamed: PackageAnswer) -> Iterator[Observation]:
    # Looking at a good end that the search never needed would build it.
    good_end, bad_end = prober.images.ends
    is_at_hand = prober.images.borrows_binaries or prober.bisection.stored_images.has_looked_for(good_end)
    good = [image(0)] if good_end != bad_end and is_at_hand else []
    points = (*good, *answer.evidence, image(prober.commit_range.last), *_passes_without_culprit(prober, answer))
    as_run = map(prober.images.as_run, points)
    for where, point in {describe(prober.commit_range, point): point for point in as_run}.items():
        low, high = sorted((point.python, point.binaries))
        is_exact = point.undone is None and point.reverted is None and not any(prober.native[low + 1 : high + 1])
        if trials := prober.trials(point):
            yield observation(prober.judge, where, is_exact, trials)
    for where, key in blamed.runs.items():
        yield observation(prober.judge, where, False, prober.judge.trials(key))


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
    """Name what happened to the test on the way from the good end to the bad one."""
    before = prober.trials(answer.evidence[0])
    if answer.verdict == "new-test":
        return "unskipped" if any(trial.signature == SKIPPED for trial in before) else "new-test"
    if prober.judge.sought:
        return "skipped" if prober.judge.sought[1] == SKIPPED else "removed"
    return "culprit" if any(trial.result == "passed" for trial in before) else "changed-failure"


def _message(prober: ImageProber) -> str:
    """Return the bad end's message: of the failure that was searched for, or else of whatever kept it from passing."""
    trials = [trial for trial in prober.trials(image(prober.commit_range.last)) if trial.result != "passed"]
    trials.sort(key=lambda trial: (trial.signature != prober.judge.expected, trial.is_cut_short))
    return trials[0].message if trials else ""


def _notes(prober: ImageProber, answer: Answer) -> Iterator[str]:
    commits = prober.commit_range
    back = sum(map(commits.is_taken_away, answer.commits))
    if answer.verdict == "range" and 0 < back < len(answer.commits):
        yield f"Only the good end has the first {plural(back, 'commit')}, so the cause may also be a fix that is there."
    failures = [trial for trial in prober.trials(image(prober.commit_range.last)) if trial.result == "failed"]
    # A file that cannot even be imported says nothing about order.
    if prober.scope == "file" and prober.target.can_run_alone and any(not trial.whole_file for trial in failures):
        yield "It failed only with its file, so it may be order-dependent. `repro` finds the test that pollutes it."
    for position, name in prober.renames:
        sha = commits.change(position).sha[:12]
        if commits.is_taken_away(position):
            yield f"Since {sha} the test is {name}."
        else:
            yield f"Before {sha} the test was {name}."
    yield from prober.images.notes_on_ends()


def in_its_run(context: Context, bad: End, test: str) -> str:
    """Make the line that shows a failure of a project or a suite. Only its run's image has their files."""
    if not (bad.run and bad.run.record.image.layer):
        return ""
    record = bad.run.record
    if record.workflow_run and record.reproduce.endswith(" --build"):  # Nobody else has that run, or its image.
        function = TestId.parse(test).function
        return f"{record.reproduce} -k {function}" if function.isidentifier() else record.reproduce
    flags = context.options.words("platform", "registry", "config_dir", "env", "memory", "on", "send_secret")
    return line_of("repro", bad.run.record.id, *flags, "--test", test)


def _reproduce(prober: ImageProber, category: str, answer: Answer) -> str:
    """Make the line that shows the failure: at the named commit if the search compiled, else on the bad image."""
    context, bad = prober.context, prober.images.ends[1]
    if line := in_its_run(context, bad, prober.target.id):
        return line
    if prober.scope == "command" or prober.history or not prober.trials(image(prober.commit_range.last)):
        return ""
    compiles = answer.commits and any(point.is_compiled for point in answer.evidence)
    position = answer.commits[-1] if compiles else prober.commit_range.last
    place = prober.images.place(position)
    installs = place.night and not (bad.ref or context.registry)  # A reader has nowhere to pull its image from.
    how = ["--image", bad.ref] if bad.ref else []
    if compiles or installs:
        how = ["--build"]
    test = TestId.parse(prober.target_at(position).id)
    keyword = ["-k", test.function] if prober.scope == "alone" else []
    carried = ("suite", "upstream", "registry", "engine", "config_dir", "patch", "env", "on", "send_secret")
    where = context.options.words(*carried)
    words = ["--platform", context.config.name, "--sha", place.argument, *how, *where, *context.options.words("memory")]
    return command_line(category, [*words, "-i", test.module, *keyword])


def finding_of(
    prober: ImageProber, question: Question, answer: Answer, between: tuple[int, int], blamed: PackageAnswer
) -> Finding:
    """Make the finding of an answer. `between` has the positions of the two images that the search came down to."""
    commit_range, images = prober.commit_range, prober.images
    positions, packages = list(answer.commits), []
    if answer.verdict == "environment":
        positions = _moved_a_pin(prober, *between)
        packages = images.package_changes(*between)
    details = [commit_range.change(position) for position in positions]
    is_placed = answer.verdict == "environment" or (bool(positions) and VERDICTS[answer.verdict].is_answer)
    good_night, bad_night = map(images.night, between) if is_placed else (None, None)
    return Finding(
        test=prober.target.id,
        variant=prober.target.variant,
        verdict=_verdict(prober, answer),
        repository=prober.history.name if prober.history else PYTORCH,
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
