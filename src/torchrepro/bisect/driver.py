"""Answer each question: first all that needs no compile, for every test, and then the rest."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from torchrepro.bisect.answers import Finding, finding_of
from torchrepro.bisect.builder import BisectBudget, OutOfTime
from torchrepro.bisect.commit_range import MAX_COMMITS
from torchrepro.bisect.new_test import find_new_test
from torchrepro.bisect.points import ever_fails, ever_passes, image
from torchrepro.bisect.prober import Bisection, ImageProber, Scope
from torchrepro.bisect.questions import Question
from torchrepro.bisect.stored_images import End, StoredImages
from torchrepro.bisect.strategy import Answer, Investigation
from torchrepro.images.under_test import ImageUnderTest
from torchrepro.investigate.repro import DOUBT
from torchrepro.model.plan import Plan
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import ImageIdentity
from torchrepro.model.run import Run
from torchrepro.options.investigation import BisectOptions
from torchrepro.testing.start import note_differences, start_record
from torchrepro.upkeep.gc_pins import release
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import Home
from torchrepro.workspace.context import Context

_FEW_TRIES = 3
_FILE_TRIES = 2
_NIGHTS_BACK = 64
_COMMITS_BACK = 16


@dataclass
class BisectResult:
    run: Run
    budget: BisectBudget
    findings: list[Finding] = field(default_factory=list)


@dataclass
class _Search:
    bisection: Bisection
    question: Question
    no_confirm: bool
    prober: ImageProber | None = None
    investigation: Investigation | None = None
    answer: Answer | None = None
    is_new: bool = False
    notes: list[str] = field(default_factory=list)

    def _prober(self, good: End, scope: Scope) -> ImageProber:
        bad = self.question.bad
        return ImageProber(
            self.bisection, self.bisection.commit_range(good, bad), (good, bad), self.question.target, scope
        )

    def _scope(self, good: End) -> ImageProber:
        """The narrowest in which the bad end fails. A test may need the others in its file to."""
        target = self.question.target
        if not target.can_run_alone:
            return self._prober(good, "command" if target.step.kind == "command" else "file")
        alone, file = self._prober(good, "alone"), self._prober(good, "file")
        bad = image(alone.commit_range.last)
        if ever_fails(alone, bad, _FEW_TRIES):
            return alone
        if ever_fails(file, bad, _FILE_TRIES):  # A flaky test does that by luck, and files are slow to run.
            return alone if ever_fails(alone, bad, DOUBT) else file
        return file if file.seen(bad).good and not alone.seen(bad).good else alone

    def start(self) -> None:
        question = self.question
        prober = self._scope(question.good or question.bad)
        if question.good or not ever_fails(prober, image(prober.commit_range.last)):
            self._investigate(prober)
        elif earlier := self._look_back(prober):
            self._investigate(earlier)

    def _investigate(self, prober: ImageProber, low: int = 0) -> None:
        self.prober, self.investigation, self.answer = prober, Investigation(prober, low), None
        self.answer = answer = self.investigation.without_compiling()
        bad = image(prober.commit_range.last)
        if answer and answer.verdict == "not-reproduced" and not prober.seen(bad).good:
            if not prober.tried(bad) or prober.is_absent(bad):
                self.answer = replace(answer, verdict="inconclusive")
                self.notes.append(
                    "On the bad commit the test is skipped or does not exist, or that commit does not build."
                )
            else:
                self.notes.append("It fails on the bad image, but not as it did in the run.")
        elif answer and answer.verdict == "inconclusive":
            self.is_new = not low and _is_too_old(prober)
            if not self.is_new:
                self.notes.append(
                    "The good commit cannot be tested or fails in another way, or the ends are too alike."
                )
        if suspect := self.investigation.suspect:
            commit = prober.commit_range.commits[suspect.commits[0]]
            self.bisection.context.progress.warn(f"Suspect for {prober.target.id}: {commit.sha[:12]} {commit.subject}")

    def _look_back(self, prober: ImageProber) -> ImageProber | None:
        """The first ancestor, at growing distances, on which the test passes or is not there yet."""
        budget = self.bisection.budget
        for number, sha in enumerate(_earlier_commits(self.bisection.context.mirror, self.question.bad.sha)):
            if number and not self.bisection.stored_images.stored_among([sha]):
                if not budget.allows_compile():
                    budget.ran_out = True
                    self.notes.append(f"It has no good end as far back as {prober.commit_range.sha(0)[:12]}.")
                    return None
                budget.check_time()
                budget.compiles += 1
            prober = self._prober(End(sha), prober.scope)
            if ever_passes(prober, image(0), _FEW_TRIES) or _is_too_old(prober):
                break
        return prober

    def _follow_arrival(self, prober: ImageProber) -> None:
        """A new test is still searched if it passed when it arrived."""
        arrival = find_new_test(prober)
        if isinstance(arrival, Answer):
            self.answer = arrival
        elif arrival == prober.commit_range.last:
            self.answer = Answer("flaky")
            self.notes.append("The test arrived in the bad commit, and both passes and fails there.")
        else:
            self.notes.append(f"The test arrived in {prober.commit_range.sha(arrival)[:12]}, and passed there.")
            self._investigate(prober, arrival)

    def finish(self) -> None:
        if self.is_new and self.prober:
            self._follow_arrival(self.prober)
        if self.answer is None and (investigation := self.investigation):
            early = investigation.best(investigation.so_far())
            is_enough = early.verdict == "suspect" and self.no_confirm
            self.answer = early if is_enough else investigation.best(investigation.exactly())

    def finding(self) -> Finding:
        question, prober, investigation = self.question, self.prober, self.investigation
        if prober is None or investigation is None:
            return Finding(test=question.target.id, verdict="inconclusive", bad=question.bad.sha, notes=self.notes)
        answer = self.answer or investigation.best(investigation.so_far())
        low, high, suspect = investigation.low, investigation.high, investigation.suspect
        if suspect and answer.verdict == "culprit":
            answer = replace(answer, evidence=(*answer.evidence, *suspect.evidence))
            if suspect.commits[0] < answer.commits[0]:
                sha = prober.commit_range.sha(suspect.commits[0])[:12]
                self.notes.append(f"Undoing {sha} also cures it: the culprit switched on what that commit added.")
        if answer.rests_on_stored:
            self.notes.append("The range rests in part on stored verdicts, which there was no time to check.")
        if answer.verdict == "range" and image(low) in answer.evidence and not prober.same_toolchain(low, high):
            self.notes.append("The toolchain changed too, and may be the cause instead.")
        return finding_of(prober, question.category, answer, (low, high), self.notes)


def _is_too_old(prober: ImageProber) -> bool:
    """The good end does not have the test yet. A command's 125 says only that it cannot tell."""
    return prober.scope != "command" and prober.is_absent(image(0))


def _earlier_commits(mirror: Mirror, bad: str) -> Iterator[str]:
    """Nightlies where there are some, because they have images."""
    ancestors = mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", mirror.resolve(bad)).split()[1:]
    sources = {nightly.source for nightly in mirror.nightlies()}
    nights = [sha for sha in ancestors if sha in sources][:_NIGHTS_BACK]
    candidates, distance = (nights, 1) if nights else (ancestors, _COMMITS_BACK)
    while distance < len(candidates):
        yield candidates[distance - 1]
        distance *= 2
    yield from candidates[-1:]


def bisect(context: Context, questions: Sequence[Question], options: BisectOptions) -> BisectResult:
    bad = questions[0].bad
    plan = Plan(tuple(question.target.step for question in questions))
    replayed = bad.run.record if bad.run else None
    identity = replayed.image if replayed else ImageIdentity(ref=bad.ref or "")
    image_under_test = ImageUnderTest(identity, bad.sha, provenance=Provenance(image_supplied=True))
    recorder = start_record(
        context, "bisect", plan, image_under_test, purpose="bisect", filtered=True, replayed=replayed
    )
    if replayed:
        note_differences(recorder, replayed)
    budget = BisectBudget(
        0 if context.config.platform.wheel else inf if options.max_compiles is None else options.max_compiles,
        time.monotonic() + options.max_time if options.max_time else inf,
        options.native_arch,
    )
    name = "bisect-" + digest_of([(q.target.id, q.bad.sha, q.good and q.good.sha) for q in questions])
    bisection = Bisection(recorder, StoredImages(context, name), budget)
    outcome, searches = (
        BisectResult(recorder.run, budget),
        [_Search(bisection, question, options.no_confirm) for question in questions],
    )
    for question in questions:  # A wrong range is the user's error, and leaves no record.
        bisection.commit_range(question.good or question.bad, question.bad)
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
        _conclude(outcome, context.home, name)
    return outcome


def _conclude(outcome: BisectResult, home: Home, hold: str) -> None:
    budget, record = outcome.budget, outcome.run.record
    unfinished = [finding for finding in outcome.findings if finding.verdict in ("range", "suspect", "inconclusive")]
    budget.ran_out |= not budget.allows_compile() and any(finding.verdict != "inconclusive" for finding in unfinished)
    for finding in unfinished if budget.ran_out else ():
        finding.notes.append("The budget ran out. The same command goes on from here.")
    if not (budget.ran_out or any(finding.verdict == "suspect" for finding in unfinished)):
        release(home, hold)
    if any(finding.verdict == "inconclusive" for finding in outcome.findings):
        record.conclusion, record.reason = Conclusion.SKIPPED, "A test has no answer."
    else:
        record.conclusion, record.reason = Conclusion.SUCCESS, "Every test has an answer."
