"""Add a run's steps up to its conclusion. Success has to be proved, and anything else is a failure or an error."""

from collections import defaultdict

from torchrepro.model.record import Record, StepRecord
from torchrepro.results.runner_faults import NO_RUNNER
from torchrepro.upstream.runtest import is_part
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import first_line
from torchrepro.util.units import plural


def _empty_files(steps: list[StepRecord], is_shard: bool) -> list[str]:
    """List the files that had to execute a case, in any of their parts, and did not.

    A split file does not count in a shard, which may not have all its parts.
    """
    outcomes = defaultdict(set)
    for step in steps:
        if step.must_execute and not (is_shard and is_part(step)):
            outcomes[step.test].add(step.outcome)
    return [test for test, seen in outcomes.items() if seen == {"empty"}]


def brief_reason(reason: str) -> str:
    """Shorten a reason to one line. A heading such as `compile failed:` is joined with what follows."""
    is_heading = first_line(reason).endswith(":")
    return first_line(" ".join(reason.split()) if is_heading else reason, 300)


def tests_failed(record: Record) -> str:
    """Give the reason of a run whose only trouble is its failed tests."""
    return f"{plural(record.counts.failed, 'test')} failed."


def lacks_runner(step: StepRecord) -> bool:
    """Tell whether the step ended because run_test.py or pytest did not start."""
    return step.outcome == "error" and step.message.startswith(NO_RUNNER)


def is_spare_shard(record: Record) -> bool:
    """Tell whether this shard is empty only because its job has fewer commands than shards."""
    return record.shard is not None and record.shard[0] > 1 and not record.steps and not record.merged_from


def conclude(record: Record) -> tuple[Conclusion, str]:
    """Return the run's conclusion and its reason. The host's errors come before PyTorch's failures."""
    steps, counts = record.steps, record.counts
    if no_runner := [step for step in steps if lacks_runner(step)]:
        others = f" and {plural(len(no_runner) - 1, 'other command')}" if len(no_runner) > 1 else ""
        return Conclusion.ERROR, f"{no_runner[0].message}\nThat was in {no_runner[0].name}{others}."
    if broken := [step for step in steps if step.outcome in ("error", "killed")]:
        return Conclusion.ERROR, f"{broken[0].name}: {broken[0].message}"
    if failed := [step for step in steps if step.outcome == "failed" and step.kind not in ("tests", "command")]:
        return Conclusion.FAILURE, f"{failed[0].name} failed:\n{failed[0].message}"
    if unfinished := [step.name for step in steps if step.outcome in ("not-run", "running", "cancelled")]:
        return Conclusion.ERROR, f"These did not finish: {', '.join(unfinished)}."
    is_shard = record.shard is not None and record.shard[1] > 1
    if empty := [*record.absent, *_empty_files(steps, is_shard)]:
        if empty == ["."]:
            how = f"All {counts.skipped:,} were skipped" if counts.skipped else "pytest found none"
            return Conclusion.ERROR, f"No test of the project ran. {how}.\nA check of your own goes by `run --command`."
        fix = "If that is expected, list each with its reason under may_run_nothing in the platform's config."
        if any(step.external for step in steps):
            fix = "Check the suite's paths, markers and config files."
        return Conclusion.ERROR, f"These critical files executed no test case: {', '.join(empty)}.\n{fix}"
    if counts.failed or any(step.outcome in ("failed", "timed-out") for step in steps):
        return Conclusion.FAILURE, tests_failed(record)
    if record.is_build or counts.executed:
        return Conclusion.SUCCESS, ""
    if is_spare_shard(record):
        return Conclusion.SKIPPED, "No test file is left for this shard."
    if checks := [step for step in steps if step.kind == "command"]:
        return Conclusion.SKIPPED, checks[0].message
    if not any(step.kind == "tests" for step in steps):
        return Conclusion.SKIPPED, "The list of tests is empty."
    return Conclusion.SKIPPED, "Every test case was skipped." if counts.skipped else "No test case matched."
