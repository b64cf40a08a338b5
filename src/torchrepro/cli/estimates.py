"""What `bisect --dry-run` says that each kind of search would cost."""

from math import ceil, log2
from typing import Any

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.questions import Question
from torchrepro.bisect.versions.driver import most_installs
from torchrepro.bisect.versions.request import VersionRequest
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.model.record import BUILD
from torchrepro.options.runs import BisectOptions
from torchrepro.triage.broken_build import failure_of
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

_FAILURE_RUNS = "A steady failure takes about 30 test runs, and a rare one 500."
_METRIC_RUNS = "An exact number takes about 40 runs, and a noisy one 250."


def of_project(terminal: Terminal) -> Result:
    terminal.tell("It installs the project on the bad end, runs it there, and then crosses the ends.")
    return _result([])


def of_versions(terminal: Terminal, request: VersionRequest) -> Result:
    """Say what a search between versions would install."""
    good, bad = request.good, request.bad
    line = [stop.label for stop in ([good, *request.releases_between(good, bad), bad] if good else [bad])]
    if good:
        terminal.tell(f"It installs up to {most_installs(len(line))} of these, and some nights: {', '.join(line)}.")
    else:
        terminal.tell(f"It installs {bad.label}, and then earlier releases until one is good.")
    terminal.show(f"They get Python {request.shelf.python}. Nothing is compiled.")
    estimate = {"test": request.check and request.check.name, "versions": line, "python": request.shelf.python}
    return _result([estimate])


def of_build(context: Context, terminal: Terminal, question: Question) -> Result:
    """Say what the bisection of a build would cost."""
    bad, commits = question.bad, _range(context, question)
    native, target = sum(commits.native), failure_of(bad.run).part.target if bad.run else ""
    compiles = {"python": 0, "native": ceil(log2(max(native, 1))) + 1}
    terminal.tell(f"build: {plural(commits.last, 'commit')}, of which {native} need a compile.")
    what = first_line(target) or "the part that fails, which a build of the bad end shows first"
    terminal.show(
        f"  It builds only {what}.",
        f"  That takes up to about {plural(compiles['native'], 'commit')}, and 8 more runs for the proof.",
    )
    estimate = {"test": BUILD, "commits": commits.last, "native_commits": native, "compiles": compiles}
    return _result([estimate])


def of_commits(context: Context, terminal: Terminal, asked: list[Question], options: BisectOptions) -> Result:
    """Say what a bisection would cost."""
    estimates: list[dict[str, Any]] = []
    for question in asked:
        commits = _range(context, question)
        native = sum(commits.native)
        compiles = {"python": min(native, 1), "native": ceil(log2(max(native, 1)))}
        estimates.append(
            {"test": question.target.id, "commits": commits.last, "native_commits": native, "compiles": compiles}
        )
        terminal.tell(f"{question.target.id}: {plural(commits.last, 'commit')}, of which {native} need a compile.")
        if supply_of(context).compiles and native:
            terminal.show(
                f"  A Python change takes no compile to find, and up to {compiles['python']} to confirm.",
                f"  A C++ change takes about {plural(compiles['native'], 'compile')}, or fewer with stored images.",
                "  One more shows that its break lasts to the bad end.",
            )
    if supply_of(context).has_one_image:
        terminal.tell("Nothing is compiled. It tries each commit's Python on this image's binaries.")
    elif not supply_of(context).compiles:
        terminal.tell(
            "Nothing is compiled. It installs the good and the bad wheel, and one more each time it halves the range."
        )
    else:
        terminal.show("The good and the bad commit are built first, if they have no image.")
    terminal.show(_METRIC_RUNS if options.metric else _FAILURE_RUNS)
    return _result(estimates)


def _range(context: Context, question: Question) -> CommitRange:
    """With no good end, the night before stands for it."""
    bad = question.bad.sha
    good = question.good.sha if question.good else context.mirror.previous_source(bad)
    return CommitRange.between(context, good or bad, bad)


def _result(estimates: list[dict[str, Any]]) -> Result:
    return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": estimates})
