"""Go on inside the submodule or the pin that a culprit moved, or the branch that it merged.

The search there has the same proof, on the culprit with only that one repository moved back. So a commit that moved a
pin and broke the test in some other way is not blamed on the pin. The outer answer stands, whatever comes of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.commits.commit_range import Sources
from torchrepro.bisect.commits.history import History
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.points import Point, image
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.questions import Question
from torchrepro.bisect.repositories.histories import PinHistory, SubmoduleHistory
from torchrepro.config.schema import ExtraPackage
from torchrepro.options.runs import BisectOptions
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.upstream.repository import submodule_address
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.project import repository_at

_SUBMODULE = frozenset({"160000"})
_NO_BUDGET = "The budget ran out before the search in there was over. The same command goes on with it."
_NO_COMPILES = "Searching in there takes compiles, which are not allowed or not possible here."


@dataclass(frozen=True)
class Move:
    """A repository that went from one commit to another, or a branch that was merged."""

    name: str
    before: str
    after: str
    history: Callable[[], History]
    is_merge: bool = False

    @property
    def said(self) -> str:
        ends = f"from {self.before[:12]} to {self.after[:12]}"
        return f"It merged a branch, {ends}." if self.is_merge else f"{first_line(self.name)} moved {ends}."


def search_other(search: FailureSearch, history: History, good: str, bad: str) -> FailureSearch:
    """Make the search for the same failure between two commits of another repository."""
    asked = search.question
    question = Question(asked.target, asked.category, End(bad, history=history), End(good), asked.inputs)
    return FailureSearch(search.bisection, question, BisectOptions())


def _submodules(prober: ImageProber, position: int) -> Iterator[Move]:
    commits, outer = prober.commit_range, prober.images.ends[1].history
    sha, top = commits.sha(position), "" if outer is None else f"{outer.name}/"

    def history(path: str, own: str) -> History:
        if (address := submodule_address(commits.mirror, sha, path)) is None:
            raise UsageError(".gitmodules has no address for it that can be fetched.")
        repository = repository_at(prober.context, address, ".gitmodules")
        around, layers = prober.images.maker(commits.last), prober.images.extra_layers
        return SubmoduleHistory(prober.bisection, repository, top + path, path, own, around, Sources.of(sha), layers)

    for path, change in commits.diffs[position].items():
        if change.modes == _SUBMODULE and change.before and change.after:
            yield Move(top + path, change.before, change.after, partial(history, path, change.after))


def _branch(prober: ImageProber, position: int) -> Iterator[Move]:
    """Yield the branch that a merge brought. PyTorch has no merges, but most other repositories do."""
    history, commits = prober.history, prober.commit_range
    parents = commits.mirror.git("log", "-1", "--format=%P", commits.sha(position)).split() if history else []
    if history and len(parents) == 2 and (start := commits.mirror.git.attempt("merge-base", *parents).text):
        yield Move(history.name, start, parents[1], lambda: history, is_merge=True)


def _pins(prober: ImageProber, low: int, bad: Point) -> Iterator[Move]:
    context, platform = prober.context, prober.context.config.platform

    def pinned(position: int, path: str) -> str:
        content = context.mirror.files(prober.commit_range.sha(position), (path,)).get(path, b"")
        return content.decode(errors="replace").strip().lower()

    def history(name: str, package: ExtraPackage) -> History:
        layered = prober.images.at_hand(bad)
        base = layered and prober.bisection.runner.make_image(layered)
        assert base
        return PinHistory(prober.bisection, repository_at(context, package.repository, name), base, name, package)

    for name, package in (platform.pins | platform.build.packages).items() if not prober.images.ends[1].history else ():
        if package.pin:
            before, after = pinned(low, package.pin), pinned(bad.python, package.pin)
            if before != after and FULL_ID.fullmatch(before) and FULL_ID.fullmatch(after):
                yield Move(name, before, after, partial(history, name, package))


def moves_in(search: FailureSearch) -> list[Move]:
    """List the submodules and pins that a search's answer moved."""
    prober, answer, investigation = search.prober, search.answer, search.investigation
    if not (prober and answer and investigation) or search.options.find_fix or prober.judge.sought:
        return []
    if answer.verdict == "environment":  # A pin of the toolchain moves with the image.
        return list(_pins(prober, investigation.low, image(investigation.high)))
    if answer.verdict != "culprit" or prober.commit_range.is_taken_away(position := answer.commits[0]):
        return []
    return [
        *_branch(prober, position),
        *_submodules(prober, position),
        *_pins(prober, position - 1, answer.evidence[1]),
    ]


def go_inside(search: FailureSearch) -> None:
    """Search what the answer moved, and then what that answer moved. It adds to `search`, and raises no error."""
    for move in moves_in(search):
        search.notes.append(f"{move.said} {_search(search, move) if search.inside is None else ''}".strip())


def _search(search: FailureSearch, move: Move) -> str:
    """Search one moved repository, and keep its answer. Returns why there is none, or an empty string."""
    assert search.prober
    bisection, outer, inner = search.bisection, search.finding(), None
    lead = "A toolchain pin moved in" if outer.verdict == "environment" else f"Culprit for {outer.test}:"
    leads = [f"{lead} {commit.sha[:12]} {commit.subject}" for commit in outer.details]
    bisection.context.progress.announce("\n".join([*leads, move.said]))
    try:
        if (history := move.history()).cost == float("inf") and not history.built(Sources.of(move.before)):
            return _NO_COMPILES
        inner = search_other(search, history, move.before, move.after)
        if expected := search.prober.judge.expected:
            inner.question = replace(inner.question, target=replace(inner.question.target, expected=expected))
        inner.start()
        inner.finish()
    except OutOfTime:
        is_narrowed = inner and inner.investigation and inner.investigation.ends_differ
        search.inside = inner if is_narrowed else None
        return _NO_BUDGET
    except TorchreproError as error:
        return f"It could not be searched. {first_line(' '.join(error.cause.split()), 400)}"
    finding = inner.finding()
    if VERDICTS[finding.verdict].is_proved or VERDICTS[finding.verdict].is_partial:
        search.inside = inner
        go_inside(inner)
        return ""
    if finding.verdict == "already-failing":
        return "The test fails where that branch starts." if move.is_merge else "Moving it back does not fix the test."
    if finding.verdict == "not-reproduced" and move.is_merge:
        return "That branch does not fail so by itself."
    return f"The search in there ended as {finding.verdict}. {' '.join(finding.notes[:1])}".strip()
