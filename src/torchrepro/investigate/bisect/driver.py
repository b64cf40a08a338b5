"""Answer each question: first all that needs no compile, for every test, and then the rest."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from torchrepro.core import holds
from torchrepro.core.errors import Conclusion
from torchrepro.core.plan import Plan
from torchrepro.core.record import ImageIdentity
from torchrepro.core.runs import Run
from torchrepro.investigate.bisect.answers import Finding, finding_of
from torchrepro.investigate.bisect.questions import Question
from torchrepro.investigate.bisect.shelf import End, Shelf
from torchrepro.investigate.bisect.site import Bench, RealSite, Scope
from torchrepro.investigate.bisect.span import MAX_COMMITS, Span
from torchrepro.investigate.bisect.strategy import Answer, Investigation, Point, image
from torchrepro.investigate.bisect.workshop import Budget, OutOfTime
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.images import Subject
from torchrepro.pipeline.testing import start_record
from torchrepro.pipeline.toolchain import digest_of

_FIRST_TRIES: dict[Scope, int] = {"alone": 3, "file": 2, "command": 1}
_NIGHTS_BACK = 64
_COMMITS_BACK = 16


@dataclass
class Outcome:
    run: Run
    budget: Budget
    findings: list[Finding] = field(default_factory=list)


@dataclass
class _Search:
    bench: Bench
    question: Question
    site: RealSite | None = None
    investigation: Investigation | None = None
    answer: Answer | None = None
    notes: list[str] = field(default_factory=list)

    def _site(self, good: End, scope: Scope) -> RealSite:
        span = Span.between(self.bench.context.mirror, good.sha, self.question.bad.sha)
        return RealSite(self.bench, span, (good, self.question.bad), self.question.target, scope)

    def _scope(self, good: End) -> RealSite:
        """The narrowest in which the bad end fails. A test may need the others in its file to."""
        target = self.question.target
        scopes: list[Scope] = ["alone", "file"] if target.can_run_alone else ["file"]
        if target.step.kind == "command":
            scopes = ["command"]
        sites = [self._site(good, scope) for scope in scopes]
        for site in sites:
            bad = image(site.span.last)
            while (
                not (tally := site.seen(bad)).bad and not tally.is_untestable and tally.runs < _FIRST_TRIES[site.scope]
            ):
                site.run(bad)
            if tally.bad:
                return site
        return next((site for site in sites if site.seen(image(site.span.last)).good), sites[0])

    def start(self) -> None:
        question = self.question
        self.site = site = self._scope(question.good or question.bad)
        if question.good is None and not site.seen(image(site.span.last)).is_untestable:
            site = self._look_back(site)
        self._investigate(site)
        if self.answer and self.answer.verdict == "inconclusive" and _is_absent(site, image(0)):
            self._find_arrival(site)

    def _investigate(self, site: RealSite) -> None:
        self.site, self.investigation, self.answer = site, Investigation(site), None
        self.answer = self.investigation.without_compiling()
        bad = image(site.span.last)
        if self.answer and self.answer.verdict == "not-reproduced" and not site.seen(bad).good:
            if not site.tried(bad) or _is_absent(site, bad):
                self.answer = replace(self.answer, verdict="inconclusive")
                self.notes.append(
                    "On the bad commit the test is skipped or does not exist, or that commit does not build."
                )
            else:
                self.notes.append("It fails on the bad image, but not as it did in the run.")
        elif self.answer and self.answer.verdict == "inconclusive" and not _is_absent(site, image(0)):
            self.notes.append("The good commit does not build or fails in another way, or the ends are too alike.")
        if suspect := self.investigation.suspect:
            commit = site.span.commits[suspect.commits[0]]
            self.bench.context.progress.warn(f"Suspect for {site.target.id}: {commit.sha[:12]} {commit.subject}")

    def _look_back(self, site: RealSite) -> RealSite:
        """The first ancestor, at growing distances, on which the test passes or is not there yet."""
        for number, sha in enumerate(_earlier_commits(self.bench.context, self.question.bad.sha)):
            is_stored = self.bench.shelf.stored_among([sha])
            if number and not is_stored:
                if not self.bench.budget.allows_compile():
                    break
                self.bench.budget.compiles += 1
            self.site = site = self._site(End(sha), site.scope)
            while not (tally := site.seen(image(0))).good and not tally.is_untestable and tally.runs < 3:
                site.run(image(0))
            if tally.good or _is_absent(site, image(0)):
                break
        return site

    def _find_arrival(self, site: RealSite) -> None:
        """The test is new. It is still searched if it passed when it arrived."""
        absent, present, unknown = 0, site.span.last, set()
        while open_ := [at for at in range(absent + 1, present) if at not in unknown]:
            middle = open_[len(open_) // 2]
            if not site.tried(point := Point(middle, site.span.last)):
                site.run(point)
            first = site.tried(point)[0]
            if first.whole_file and first.signature != site.expected:
                unknown.add(middle)
            else:
                absent, present = (middle, present) if first.result == "absent" else (absent, middle)
        arrival = Point(present, site.span.last)
        while present < site.span.last and (tally := site.seen(arrival)).runs < 3 and not tally.good:
            site.run(arrival)
        self.answer = Answer("new-test", range(absent + 1, present + 1), (arrival,))
        if present < site.span.last and site.seen(arrival).good:
            self.notes.append(f"The test arrived in {site.span.sha(present)[:12]}, and passed there.")
            self._investigate(self._site(End(site.span.sha(present)), site.scope))

    def finish(self) -> None:
        investigation = self.investigation
        if self.answer is None and investigation:
            is_enough = investigation.suspect and self.bench.context.request.no_confirm
            self.answer = investigation.best(investigation.so_far() if is_enough else investigation.exactly())

    def finding(self) -> Finding:
        question, investigation = self.question, self.investigation
        if self.site is None or investigation is None:
            return Finding(test=question.target.id, verdict="inconclusive", bad=question.bad.sha, notes=self.notes)
        answer = self.answer or investigation.best(investigation.so_far())
        suspect = investigation.suspect
        if suspect and answer.verdict == "culprit" and list(suspect.commits) != list(answer.commits):
            sha = self.site.span.sha(suspect.commits[0])[:12]
            self.notes.append(f"Undoing {sha} also cures it: the culprit switched on what that commit added.")
        if suspect and answer.verdict == "culprit":
            answer = replace(answer, evidence=(*answer.evidence, *suspect.evidence))
        return finding_of(self.site, question.category, answer, (investigation.low, investigation.high), self.notes)


def _is_absent(site: RealSite, point: Point) -> bool:
    return {tried.result for tried in site.tried(point)} == {"absent"}


def _earlier_commits(context: Context, bad: str) -> Iterator[str]:
    """Nightlies where there are some, because they have images."""
    mirror = context.mirror
    ancestors = mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", mirror.resolve(bad)).split()[1:]
    sources = {nightly.source for nightly in mirror.nightlies()}
    nights = [sha for sha in ancestors if sha in sources][:_NIGHTS_BACK]
    candidates, distance = (nights, 1) if nights else (ancestors, _COMMITS_BACK)
    while distance < len(candidates):
        yield candidates[distance - 1]
        distance *= 2
    yield from candidates[-1:]


def bisect(context: Context, questions: Sequence[Question]) -> Outcome:
    request, bad = context.request, questions[0].bad
    plan = Plan(tuple(question.target.step for question in questions))
    subject = Subject(bad.run.record.image if bad.run else ImageIdentity(ref=bad.ref or ""), bad.sha)
    recorder = start_record(
        context, plan, subject, bad.run.record if bad.run else None, purpose="bisect", category="bisect", filtered=True
    )
    budget = Budget(
        inf if request.max_compiles is None else request.max_compiles,
        time.monotonic() + request.max_time if request.max_time else inf,
    )
    name = "bisect-" + digest_of([(q.target.id, q.bad.sha, q.good and q.good.sha) for q in questions])
    bench = Bench(recorder, Shelf(context, name), budget)
    outcome, searches = Outcome(recorder.run, budget), [_Search(bench, question) for question in questions]
    for question in questions:  # A wrong range is the user's error, and leaves no record.
        Span.between(context.mirror, (question.good or question.bad).sha, question.bad.sha)
    with recorder.recording():
        if recorder.lacks_gpus(plan.min_gpus):
            return outcome
        for question in questions:
            recorder.pin(question.inputs)
        try:
            for stage in (_Search.start, _Search.finish):
                for search in searches:
                    stage(search)
        except OutOfTime:
            pass
        outcome.findings = [search.finding() for search in searches]
        _conclude(outcome, context, name)
    return outcome


def _conclude(outcome: Outcome, context: Context, hold: str) -> None:
    budget, record = outcome.budget, outcome.run.record
    unfinished = [finding for finding in outcome.findings if finding.verdict in ("range", "suspect", "inconclusive")]
    budget.ran_out |= bool(unfinished) and not budget.allows_compile()
    for finding in unfinished if budget.ran_out else ():
        finding.notes.append("The budget ran out. The same command goes on from here.")
    if not (budget.ran_out or any(finding.verdict == "suspect" for finding in unfinished)):
        holds.release(context.home, hold)
    if any(finding.verdict == "inconclusive" for finding in outcome.findings):
        record.conclusion, record.reason = Conclusion.SKIPPED, "A test has no answer."
    else:
        record.conclusion, record.reason = Conclusion.SUCCESS, "Every test has an answer."
