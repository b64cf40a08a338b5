"""The verdicts that a bisection can give."""

from typing import Literal

Verdict = Literal[
    "culprit",
    "fix",
    "no-change",
    "suspect",
    "range",
    "flaky",
    "environment",
    "already-failing",
    "not-reproduced",
    "new-test",
    "unskipped",
    "skipped",
    "removed",
    "changed-failure",
    "inconclusive",
]
