"""The table of verdicts: what each one claims, and how it is worded.

Code asks the table, as in `VERDICTS[finding.verdict].is_proved`, and keeps no list of verdicts of its own. The manual's
table is generated from `meaning` and `what_to_do`. The names are stored and appear in JSON, so they never change.
"""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal[
    "culprit",
    "fix",
    "suspect",
    "range",
    "environment",
    "flaky",
    "already-failing",
    "not-reproduced",
    "no-change",
    "new-test",
    "unskipped",
    "skipped",
    "removed",
    "changed-failure",
    "inconclusive",
]


@dataclass(frozen=True, kw_only=True)
class VerdictInfo:
    """One row of the table."""

    # For the manual, as Markdown.
    meaning: str
    what_to_do: str

    # For a bisection's output. A sentence that ends in a colon leads to the list of commits.
    sentence: str
    sentence_backwards: str = ""  # Takes its place where the bad end lacks the commits.
    sentence_for_metric: str = ""
    commits_heading: str = ""  # For commits that the sentence does not lead to.

    # For the report of a night.
    remark: str = ""  # Beside a test, under the commit that broke it.
    summary: str = ""  # Of a failure that has no proved culprit.

    names_commit: bool = False  # It names the commit that made the change, and not a range.
    is_proved: bool = False  # Runs on both sides of the change have shown its cause.
    is_partial: bool = False  # It narrows the cause down, and more runs or compiles could settle it.
    is_answer: bool = True
    broke_test: bool = False  # Its commit is to blame for a failing test.
    is_shareable: bool = False  # Its commit is worth trying on the night's other failures.
    is_chance: bool = False  # It puts the failure down to chance, so it does not carry over to the next night.
    ends_agree: bool = False  # The good end behaves as the bad one does.
    may_be_packages: bool = False  # The images' packages may be the cause, so what is known of them is shown.
    may_be_broken_check: bool = False  # A user's script that cannot run at all gets this verdict too.
    opposite: Verdict | None = None  # The verdict on the same change where the search takes the commit away.


_DIFFERS_FROM_PARENT = "It differs between {commits} and its parent, each on its own build:"

VERDICTS: dict[Verdict, VerdictInfo] = {
    "culprit": VerdictInfo(
        meaning="The test fails at this commit and passes at its parent, or the metric changes there.",
        what_to_do="Report it on the commit's pull request. `bisect.md` is ready to paste.",
        sentence="It fails at this commit and passes at its parent:",
        sentence_for_metric=_DIFFERS_FROM_PARENT,
        names_commit=True,
        is_proved=True,
        broke_test=True,
        is_shareable=True,
        opposite="fix",
    ),
    "fix": VerdictInfo(
        meaning="The test passes at this commit and fails at its parent. The bad end lacks the commit.",
        what_to_do="Cherry-pick it, or move to a version that has it.",
        sentence="It passes at this commit and fails at its parent:",
        sentence_for_metric=_DIFFERS_FROM_PARENT,
        names_commit=True,
        is_proved=True,
    ),
    "suspect": VerdictInfo(
        meaning="Undoing this commit's Python changes fixes the test, but no build of the commit has confirmed that.",
        what_to_do="Read the commit. To confirm it, bisect again with a compile allowed.",
        sentence="Undoing this commit {effect}, but no build of the commit has confirmed that yet:",
        sentence_backwards="Applying this commit to the bad end {effect}, but no build of it has confirmed that yet:",
        sentence_for_metric="The Python part of {commits} changes it, but no build has confirmed that yet:",
        summary="The suspect {first} is not confirmed.",
        names_commit=True,
        is_partial=True,
        broke_test=True,
        is_shareable=True,
    ),
    "range": VerdictInfo(
        meaning="The cause is among these commits, or between two versions. Some cannot be tried, or it is gradual.",
        what_to_do="Read the note that says why. If the budget ended, run the same command again.",
        sentence="The culprit is among these commits:",
        sentence_backwards="The fix is among these commits:",
        sentence_for_metric="It changes among these commits:",
        summary="The cause is among {count}, from {first} to {last}.",
        is_partial=True,
        may_be_packages=True,
    ),
    "environment": VerdictInfo(
        meaning="A package or the toolchain caused it, and not PyTorch's sources.",
        what_to_do="Pin the package that is named, or compare the two images' packages.",
        sentence="The cause is outside PyTorch's sources: the two images differ in their packages or toolchain.",
        sentence_for_metric="The same sources measure differently on the two images, so no PyTorch commit is to blame.",
        commits_heading="These commits moved a toolchain pin:",
        summary="The cause is in the image's packages or toolchain.",
        is_proved=True,
        may_be_packages=True,
    ),
    "flaky": VerdictInfo(
        meaning="The test fails at random on both ends.",
        what_to_do="Fix the test, or list it as a known failure.",
        sentence="It fails at random on both ends, so no commit is to blame.",
        summary="It fails at random on the last good night too, so no commit is to blame.",
        is_chance=True,
        ends_agree=True,
    ),
    "already-failing": VerdictInfo(
        meaning="The test fails in the same way on the good end.",
        what_to_do="Give an older `--good`, or check that the test can pass on this host.",
        sentence="It fails on the good end too.",
        summary="It fails on the earlier image too, so no commit in between is to blame.",
        ends_agree=True,
        may_be_broken_check=True,
    ),
    "not-reproduced": VerdictInfo(
        meaning="On the bad end the test passes here, or fails with another error than the one recorded.",
        what_to_do="Run `repro`, which says how this host differs from the one where it failed.",
        sentence="The failure does not reproduce here.",
        summary="The failure did not reproduce.",
        is_chance=True,
    ),
    "no-change": VerdictInfo(
        meaning="The metric is the same on both ends, within the noise.",
        what_to_do="Check the two ends, and that the script measures what changed.",
        sentence="The two ends do not differ by more than the noise, so no commit is to blame.",
        sentence_for_metric="No commit is to blame: a larger change between the ends is ruled out.",
        ends_agree=True,
    ),
    "new-test": VerdictInfo(
        meaning="This commit added the test, and it failed from the start.",
        what_to_do="Report it on the commit's pull request.",
        sentence="It does not exist on the good end, and it has failed since this commit added it:",
        sentence_backwards="It is not there at this commit's parent, and arrived with this commit:",
        remark="added by it",
        names_commit=True,
        is_proved=True,
        broke_test=True,
        opposite="removed",
    ),
    "unskipped": VerdictInfo(
        meaning="The test was skipped or expected to fail until this commit, and has failed since.",
        what_to_do="Report it on the commit's pull request. The bug itself may be older.",
        sentence="It is skipped or expected to fail on the good end, and has failed since this commit changed that:",
        sentence_backwards="It is skipped at this commit's parent, and runs from this commit on:",
        remark="skipped before it",
        names_commit=True,
        is_proved=True,
        broke_test=True,
        opposite="skipped",
    ),
    "skipped": VerdictInfo(
        meaning="The test is skipped from this commit on.",
        what_to_do="Check that the skip is meant. It may hide a failure.",
        sentence="It runs at this commit's parent, and is skipped from this commit on:",
        names_commit=True,
        is_proved=True,
        opposite="unskipped",
    ),
    "removed": VerdictInfo(
        meaning="This commit removed or renamed the test.",
        what_to_do="Look in the commit for its new name.",
        sentence="It is there at this commit's parent, and this commit removed or renamed it:",
        names_commit=True,
        is_proved=True,
        opposite="new-test",
    ),
    "changed-failure": VerdictInfo(
        meaning="The test was failing already, and this commit changed its error.",
        what_to_do="Report this error. To find the first one, bisect with the commit's parent as `--bad`.",
        sentence="It already fails at this commit's parent, and this commit changes the error to the bad end's:",
        sentence_backwards="It fails with the bad end's error at this commit's parent, and this commit changes it:",
        remark="had another error before it",
        names_commit=True,
        is_proved=True,
        broke_test=True,
    ),
    "inconclusive": VerdictInfo(
        meaning="An end cannot be tested, the ends cannot be told apart, or the budget ended first.",
        what_to_do="Read the note that says why.",
        sentence="There is no answer.",
        sentence_for_metric="There is no answer.",
        is_answer=False,
        may_be_broken_check=True,
    ),
}
