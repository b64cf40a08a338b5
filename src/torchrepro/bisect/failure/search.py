"""Lead one test's search, from choosing how to run it to its finding."""

from dataclasses import dataclass, field, replace
from math import inf

from torchrepro.answers.findings import PYTORCH, Finding
from torchrepro.answers.packages import PackageAnswer
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.points import Point, ever_fails, ever_passes, image
from torchrepro.bisect.failure.finding import finding_of, lacks_compiles, obstacles
from torchrepro.bisect.failure.new_test import find_new_test, images_around_arrival, passes_on_its_image, refuted
from torchrepro.bisect.failure.other_numbers import OtherNumbers, other_numbers_in
from torchrepro.bisect.failure.strategy import Answer, Investigation
from torchrepro.bisect.failure.unusual_ends import (
    ALIKE,
    FEW_TRIES,
    EndReading,
    is_too_old,
    read_bad_end,
    read_good_end,
    same_on_both_ends,
)
from torchrepro.bisect.judge import ABSENT
from torchrepro.bisect.packages.search import find_packages
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.questions import Question
from torchrepro.bisect.view import may_not_have_lasted
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.trials import Scope
from torchrepro.repro.repro import TRIES_ALONE
from torchrepro.results.check_output import advice_for
from torchrepro.search.posterior import Tally

_FILE_TRIES = 2
_IRREGULAR = "It both passes and fails in this range, too irregularly to find the commit."
_OLD_PYTHON_FAILS = (
    "The good commit's Python fails on this image too. To tell whether the binaries broke it, or it failed already,"
    " bisect where there is podman or Docker."
)
_MAY_NOT_LAST = "The test breaks in this range. A later fix and a second break have not been ruled out yet."


@dataclass
class FailureSearch:
    """One test's search. `start` does all that needs no compile, `finish` the rest, and `finding` reports."""

    bisection: Bisection
    question: Question
    options: BisectOptions
    recorded: tuple[Tally, Tally] = (Tally(), Tally())
    prober: ImageProber | None = None
    investigation: Investigation | None = None
    answer: Answer | None = None
    is_new: bool = False  # The good end does not have the test.
    next_command: str = ""
    packages: PackageAnswer = field(default_factory=PackageAnswer)
    notes: list[str] = field(default_factory=list)
    other_numbers: OtherNumbers | None = None  # Why the search was made again, by the error's numbers.
    inside: "FailureSearch | None" = None  # Of the submodule or the pin that its culprit moved.

    def _prober(self, good: End, scope: Scope) -> ImageProber:
        good = replace(good, history=self.question.bad.history)
        prober = ImageProber(self.bisection, (good, self.question.bad), self.question.target, scope, self.recorded)
        prober.likely = self.question.likely
        return prober

    def _choose_scope(self, good: End) -> ImageProber:
        """Find the narrowest scope in which the bad end fails. A test may fail only after the others in its file."""
        target = self.question.target
        if not target.can_run_alone:
            return self._prober(good, target.narrowest_scope)
        alone, file = self._prober(good, "alone"), self._prober(good, "file")
        bad = image(alone.commit_range.last)
        if ever_fails(alone, bad, FEW_TRIES):
            return alone
        if ever_fails(file, bad, _FILE_TRIES):  # A flaky test does that by luck, and files are slow to run.
            return alone if ever_fails(alone, bad, TRIES_ALONE) else file
        return file if file.seen(bad).good and not alone.seen(bad).good else alone

    def start(self) -> None:
        prober = self._follow_rename(self._choose_scope(self.question.good or self.question.bad))
        if self.question.good or not ever_fails(prober, image(prober.commit_range.last)):
            self._investigate(prober)
        elif earlier := self._look_back(prober):
            self._investigate(earlier)

    def try_answer_of(self, other: "FailureSearch") -> bool:
        """Take the culprit or suspect of another test's search, if runs of this test on each side of it agree."""
        question, theirs, answer = self.question, other.prober, other.answer
        if not (theirs and other.investigation and answer and VERDICTS[answer.verdict].is_shareable):
            return False
        since = {commit.sha for commit in theirs.commit_range.commits[answer.commits[0] :]}
        if other.question.bad.sha != question.bad.sha or (question.good and question.good.sha in since):
            return False
        prober = self._choose_scope(theirs.images.ends[0])
        prober.images.needs_all_flags = theirs.images.needs_all_flags
        investigation = Investigation(prober)
        own = investigation.confirm(other.investigation, answer)
        if own is None or other_numbers_in(prober, own):
            return False
        self.prober, self.investigation, self.answer, self.is_new = prober, investigation, own, False
        self.other_numbers = None
        return True

    def _follow_rename(self, prober: ImageProber) -> ImageProber:
        """Switch to the test's name on the bad end, if it was given by its old name and fails under the new one."""
        asked, bad = self.question, image(prober.commit_range.last)
        is_gone = prober.scope == "alone" and {trial.state for trial in prober.trials(bad)} == {ABSENT}
        renamed = prober.renamed_since_good_end() if asked.good and is_gone else None
        if not (asked.good and renamed):
            return prober
        self.question = replace(asked, target=renamed)
        other = self._choose_scope(asked.good)
        if other.seen(bad).bad:
            return other
        self.question = asked
        if other.seen(bad).good:
            self.notes.append(f"On the bad end the test is {renamed.id}, which passes.")
        return prober

    def _investigate(self, prober: ImageProber, low: int = 0) -> None:
        """Search without compiling, and follow up whatever is unusual about the ends."""
        self.prober, self.investigation, self.answer = prober, Investigation(prober, low), None
        self.answer = answer = self.investigation.without_compiling()
        if answer and answer.verdict == "not-reproduced":
            if not prober.seen(answer.evidence[0]).good:
                self.answer = None  # It is no answer yet, should the time run out here.
            reading = read_bad_end(prober, self.question, self.options)
            self.answer = answer
            self._follow(prober, reading)
        elif answer and answer.verdict == "inconclusive" and not answer.is_unproved:
            self._follow(prober, ALIKE if low else read_good_end(prober))
        elif answer and prober.judge.sought and VERDICTS[answer.verdict].ends_agree:
            self._follow(prober, same_on_both_ends(prober))
        elif answer is None and self.investigation.suspect:
            prober.announce(self.investigation.suspect.commits[0])
        elif answer is None and self.investigation.follows_binaries:
            self._try_packages(prober, self.investigation)
        self._heed_numbers()

    def _heed_numbers(self) -> bool:
        """Search again if the answer rests on an error with other steady numbers. Returns whether it did."""
        prober, answer = self.prober, self.answer
        if not (prober and answer) or self.other_numbers or self.options.find_fix:  # A fix makes it pass.
            return False
        self.answer = None  # It is no answer yet, should the time run out here.
        self.other_numbers = other = other_numbers_in(prober, answer)
        if other is None:
            self.answer = answer
            return False
        prober.explain("Its error has other numbers there than on the bad end, so the search goes on.")
        prober.judge.numbers, self.packages, self.is_new = other.of_bad_end, PackageAnswer(), False
        self._investigate(prober, other.point.python if is_too_old(prober) else 0)
        return True

    def _follow(self, prober: ImageProber, reading: EndReading) -> None:
        self.notes += filter(None, [reading.note])
        self.is_new, self.next_command = reading.is_new, reading.next_command
        if reading.is_inconclusive:
            self.answer = Answer("inconclusive")
        elif reading.is_new:
            self.answer = None
        elif reading.sought or reading.former:
            prober.judge.sought, prober.judge.former = reading.sought, reading.former
            self._investigate(prober)

    def _try_packages(self, prober: ImageProber, investigation: Investigation) -> None:
        """Search the packages before any compile, since swapping them takes seconds."""
        low, high = investigation.low, investigation.high
        if investigation.start != image(low) or prober.same_toolchain(low, high):
            return
        self.packages = find_packages(prober, image(low), image(high))
        if self.packages.culprits:
            self.answer = Answer("environment", evidence=(image(low), Point(low, high), image(high)))
            self.notes.append("No commit was compiled, so a C++ change may be involved too.")

    def _look_back(self, prober: ImageProber) -> ImageProber | None:
        """Find a good end: the first ancestor, at growing distances, on which the test passes or is not there yet."""
        budget, stored_images = self.bisection.budget, self.bisection.stored_images
        earlier = list(stored_images.earlier_commits(self.question.bad.sha))
        if not earlier:
            noun = stored_images.supply.noun
            self.notes.append(f"It fails on the bad end, and there is no earlier {noun} to compare with.")
            self.answer = Answer("inconclusive")
            return None
        for number, sha in enumerate(earlier):
            if not (stored_images.supply.has_one_image or stored_images.stored_among([sha])):
                if not budget.allows_compile():
                    budget.ran_out = True
                    self.notes.append(
                        f"It does not pass on any commit that was tried, back to {prober.commit_range.sha(0)[:12]}."
                    )
                    return None
                budget.check_time()
                budget.compiles += number > 0  # The first stands for the good end.
            prober = self._prober(End(sha), prober.scope)
            if ever_passes(prober, image(0), FEW_TRIES) or is_too_old(prober):
                break
        return prober

    def _follow_arrival(self, prober: ImageProber) -> None:
        """Find where a new test arrived. If it passed there, search for its break from there on."""
        absent, present = images_around_arrival(prober)
        commits = prober.commit_range
        if present < commits.last and passes_on_its_image(prober, present):
            self.notes.append(f"The test does not run on the good end, but it passes at {commits.sha(present)[:12]}.")
            self._investigate(self._prober(End(commits.sha(present)), prober.scope))
            return
        present = present if prober.seen(image(present)).bad else commits.last
        if absent:
            prober = self._prober(End(commits.sha(absent)), prober.scope)
        self.prober, self.investigation = prober, Investigation(prober)
        self.investigation.high = high = present - absent
        arrival = find_new_test(prober, self.investigation)
        if isinstance(arrival, Answer):
            self.answer = arrival
        elif arrival == prober.commit_range.last:
            self.answer = Answer("flaky")
            self.notes.append("The test runs only on the bad commit, and both passes and fails there.")
        else:
            passed = self.investigation.exact(arrival)
            how = "last ran at" if prober.commit_range.is_taken_away(arrival) else "arrived in"
            sha = prober.commit_range.sha(arrival)[:12]
            if prober.is_absent(self.investigation.exact(arrival - 1)):
                self.notes.append(f"The test {how} {sha}, and passed there.")
            else:
                self.notes.append(f"The test does not run on the good end, but it passes at {sha}.")
            if prober.cost(Investigation(prober).exact(arrival)) < inf:
                self._investigate(prober, arrival)
            else:  # Only on the nearer image could it be run there.
                pair = passed, image(high)
                is_proved = self.investigation.proof.shows(*pair)
                self.answer = Answer("range", range(arrival + 1, high + 1), pair) if is_proved else refuted(pair)

    def finish(self) -> None:
        if self.is_new and self.prober:
            self._follow_arrival(self.prober)
        investigation = self.investigation
        if self.answer is None and investigation:
            early = investigation.best(investigation.so_far())
            is_enough = early.verdict == "suspect" and self.options.no_confirm
            has_a_lead = investigation.suspect or investigation.likeliest_native
            if self.prober and not has_a_lead and self.bisection.budget.allows_compile():
                self.prober.expect_compiles()
            self.answer = early if is_enough else investigation.best(investigation.exactly())
        if self._heed_numbers():
            FailureSearch.finish(self)
        elif self._only_the_image_changes_numbers() and self.prober and self.other_numbers:
            self.answer, self.prober.judge.numbers = self.other_numbers.answer, None
            self.notes.append("The numbers in its error differ with the image's packages or toolchain.")
        elif self.prober and self.answer and self.answer.verdict == "environment" and not self.packages.culprits:
            self.packages = find_packages(self.prober, *self.answer.evidence)

    def _has_no_pass_behind(self, answer: Answer) -> bool:
        """Tell whether the search went by numbers, and came to a place where the test fails on both sides."""
        prober = self.prober
        if not (prober and prober.judge.numbers):
            return False
        return not any(trial.result == "passed" for point in answer.evidence for trial in prober.trials(point))

    def _only_the_image_changes_numbers(self) -> bool:
        return (
            self.answer is not None and self.answer.verdict == "environment" and self._has_no_pass_behind(self.answer)
        )

    def finding(self) -> Finding:
        question, prober, investigation = self.question, self.prober, self.investigation
        if prober is None or investigation is None or not self.bisection.stored_images.has_looked_for(question.bad):
            test, variant, bad = question.target.id, question.target.variant, question.bad.sha
            return Finding(
                test=test,
                variant=variant,
                verdict="inconclusive",
                repository=question.bad.history.name if question.bad.history else PYTORCH,
                bad=bad,
                notes=self.notes,
                unfinished=not self.answer,
            )
        answer = self.answer or investigation.best(investigation.so_far())
        low, high, suspect = investigation.low, investigation.high, investigation.suspect
        notes, inside, last = list(self.notes), [], prober.commit_range.last
        if prober.images.borrows_binaries and VERDICTS[answer.verdict].ends_agree:
            answer = Answer("inconclusive", evidence=answer.evidence)
            notes.append(_OLD_PYTHON_FAILS)
        if suspect and answer.verdict == "culprit":
            answer = replace(answer, evidence=(*answer.evidence, *suspect.evidence))
            if any(trial.result == "passed" for trial in prober.trials(suspect.evidence[-1])):
                notes += _what_undoing_shows(prober.commit_range, suspect.commits[0], answer.commits[0])
        elif answer.verdict == "culprit":  # A range with no native commit has no suspect, but this is tried there too.
            culprit = answer.commits[0]
            if {trial.result for trial in prober.trials(Point(last, last, undone=culprit))} == {"passed"}:
                notes += _what_undoing_shows(prober.commit_range, culprit, culprit)
        if self.other_numbers and self._has_no_pass_behind(answer):
            notes.append(self.other_numbers.note(prober))
        if answer.first_break:
            notes.append(may_not_have_lasted(prober.commit_range, answer.first_break))
        if answer.unfollowed:
            sha = prober.commit_range.change(answer.unfollowed).sha[:12]
            notes.append(f"It breaks in {sha}. Showing that this break lasts to the bad end takes another compile.")
        if answer.is_unproved:
            notes.append(_unproved(prober.commit_range, answer))
        if answer.verdict == "range":
            inside = [investigation.exact(commit) for commit in answer.commits[:-1]]
            if image(low) in answer.evidence and not prober.same_toolchain(low, high):
                inside.append(investigation.exact(low))
                if not prober.images.borrows_binaries:
                    notes.append("The toolchain changed too, and may be the cause instead.")
        # Packages that fixed nothing say little once a commit is named, here or inside a pin.
        may_be_packages = VERDICTS[answer.verdict].may_be_packages and (self.packages.culprits or not self.inside)
        packages = self.packages if may_be_packages else PackageAnswer()
        finding = finding_of(prober, question, answer, (low, high), packages)
        finding.good = question.good.sha if question.good else finding.good
        finding.unfinished = self.answer is None or answer.verdict == "suspect" or lacks_compiles(prober, inside)
        is_cut_short = finding.unfinished and not (answer.is_unproved or answer.unfollowed or answer.first_break)
        if answer.verdict == "range" and is_cut_short and answer.commits[-1] < last:
            notes.append(_MAY_NOT_LAST)
        reasons = obstacles(prober, inside)
        is_unexplained = answer.verdict == "range" and not (reasons or finding.unfinished)
        if is_unexplained and any(prober.seen(point).is_mixed for point in (*inside, *answer.evidence)):
            reasons.append(_IRREGULAR)
        finding.notes = list(dict.fromkeys([*notes, *reasons, *finding.notes]))
        if prober.scope == "command" and VERDICTS[answer.verdict].may_be_broken_check:
            finding.notes += filter(None, [advice_for(finding.message)])
        finding.next_command, finding.inside = self.next_command, self.inside.finding() if self.inside else None
        return finding


def _unproved(commits: CommitRange, answer: Answer) -> str:
    if answer.verdict == "range":
        return "There was no time to prove this range, so it only says where the search will look next."
    before, after = (commits.sha(point.python)[:12] for point in answer.evidence)
    return f"The search pointed to a change from {before} to {after}, but new runs on each in turn did not show one."


def _what_undoing_shows(commits: CommitRange, suspect: int, culprit: int) -> list[str]:
    """Say what it means that the bad end passes without the suspect's Python."""
    sha = commits.change(suspect).sha[:12]
    if commits.is_taken_away(suspect):
        return [f"The Python of {sha} applies cleanly to the bad end, and fixes the test there."]
    switched_on = f"Undoing {sha} also fixes it: the culprit switched on what that commit added."
    return [switched_on] if suspect < culprit else []
