"""The types of what a partner posts and what the relay dispatches. The Lambda and `receive` both check by them."""

import re
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, convert

Repository = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,99}/[A-Za-z0-9_.-]{1,100}\Z")]
Digits = Annotated[str, Meta(pattern=r"\A[0-9]{1,20}\Z")]
_Count = Annotated[int, Meta(ge=0, le=10**9)]
_Number = Digits | Annotated[int, Meta(ge=0, le=2**53)]
_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Time = Annotated[datetime, Meta(tz=True)]
_Conclusion = Literal["success", "failure", "cancelled", "timed_out", "skipped", "neutral", "action_required", "stale"]


class CaseCounts(Struct, frozen=True):
    passed: _Count = 0
    failed: _Count = 0
    skipped: _Count = 0


class PartnerResult(Struct, frozen=True, omit_defaults=True):
    """The result of one job, as a partner posts it. Other keys are dropped, so a body cannot speak for the relay."""

    status: Literal["completed", "in_progress"]
    conclusion: _Conclusion | None
    event_type: _Name | None = None
    delivery_id: _Name | None = None
    job_name: _Name | None = None
    workflow_name: _Name | None = None
    run_id: _Number | None = None
    run_attempt: _Number | None = None
    started_at: _Time | None = None
    completed_at: _Time | None = None
    test_results: CaseCounts | None = None

    def __post_init__(self) -> None:
        if (self.status == "completed") == (self.conclusion is None):
            raise ValueError("`conclusion` must be set when `status` is completed, and null before")
        if not f"{self.job_name}{self.workflow_name}{self.event_type}{self.delivery_id}".isprintable():
            raise ValueError("names, `event_type` and `delivery_id` must each be one line of printable text")
        times = [time for time in (self.started_at, self.completed_at) if time]
        if times != sorted(times) or any(not 2000 <= time.year < 3000 for time in times):
            raise ValueError("`started_at` and `completed_at` must be real times, in that order")

    @property
    def unfit_for_hud(self) -> str | None:
        """The reason why the HUD cannot take this result, if there is one."""
        if self.status != "completed":
            return "the job has not finished"
        if self.conclusion == "skipped":
            return "the job was skipped"
        if self.event_type not in (None, "nightly", "periodic"):
            return "its `event_type` is neither nightly nor periodic"
        if not re.fullmatch("[0-9a-fA-F]{40}", self.delivery_id or ""):
            return "it has no `delivery_id` that names the PyTorch commit by all 40 digits"
        return None if self.run_id else "it has no `run_id`"


def read_result(body: object) -> PartnerResult:
    """Check a posted body. An empty string, which an unset workflow expression gives, counts as an absent field."""
    if isinstance(body, dict):
        body = {key: None if value == "" else value for key, value in body.items()}
    return convert(body, PartnerResult)


class Decision(Struct, frozen=True):
    """What the relay decided about a result, from the token and the allowlist alone."""

    source_repo: Repository
    forward_to_hud: bool = False


class Envelope(Struct, frozen=True):
    """A dispatch's `client_payload`. It is nested because GitHub takes only ten keys at the top level."""

    result: PartnerResult
    relay: Decision
