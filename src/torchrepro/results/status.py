"""Say how a test or a test file did in a run. Triage, history, issues, bisect and streaks all ask here.

A case that several steps ran has the worst of its results.

A file has a result of its own only when it fails as a whole, as at import. That failure is over once the file runs to
its end and reports its cases. The file has then `passed`, unless one of them failed: those are failures of their own,
and the file's status is `cases-failed`. A file that was cut short, or narrowed by -k, says nothing and is `not-run`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct

from torchrepro.model.coverage import keyword_of
from torchrepro.model.notes import NoteKind
from torchrepro.model.record import Case, Counts, Status, StepRecord
from torchrepro.model.run import Run
from torchrepro.model.testid import file_of, is_case
from torchrepro.util.errors import Conclusion

FileStatus = Literal["passed", "skipped", "cases-failed"]
TestStatus = Status | Literal["cases-failed", "not-run"]

BY_SEVERITY: tuple[Status, ...] = ("skipped", "passed", "flaky", "failed")
EXECUTED = ("passed", "flaky", "failed", "cases-failed")


class FileResult(Struct, frozen=True):
    """A file that did not fail as a whole, and so has no `Case`."""

    status: FileStatus


Result = Case | FileResult


def results_in(run: Run, keys: Collection[str], failed_in: Run | None = None) -> dict[str, Result]:
    """Find the results of those of these tests and files that ran. See `finished_files` for `failed_in`."""
    found: dict[str, Result] = {}
    for case in run.results():
        key = case.key
        if key in keys and (key not in found or _is_worse(case.status, found[key].status)):
            found[key] = case
    if wanted_files := [key for key in keys if not is_case(key) and key not in found]:
        finished = finished_files(run, failed_in)
        for key in wanted_files:
            file = key.partition(" ")[0]  # Without its variant.
            if file in finished:
                found[key] = FileResult(finished[file])
    return found


def statuses_in(run: Run, failed_in: Run | None = None) -> dict[str, TestStatus]:
    """Find the status of every test and file that ran. It keeps no `Case`, as a run can have 500,000."""
    found: dict[str, TestStatus] = {}
    for case in run.results():
        key = case.key
        if key not in found or _is_worse(case.status, found[key]):
            found[key] = case.status
    for file, status in finished_files(run, failed_in).items():
        found.setdefault(file, status)
    return found


def finished_files(run: Run, failed_in: Run | None = None) -> dict[str, FileStatus]:
    """Find the status of each file that ran to its end and did not fail as a whole.

    `failed_in` is the run whose failures are being followed. See `runs_as_much` for a file that -k has narrowed.
    """
    record = run.record
    has_ended = record.conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE)
    replays_some_shards = bool(record.notes_of_kind(NoteKind.MISSING_SHARDS))
    if record.shard not in (None, (1, 1)) or (record.merged_from and not has_ended) or replays_some_shards:
        return {}  # A part of any file may be in a shard that is missing.
    filters, filters_then = filters_in(run), filters_in(failed_in) if failed_in else {}
    finished = {}
    for file, steps in _steps_by_file(run).items():
        if runs_as_much(filters.get(file), filters_then.get(file)) and all(ran_to_its_end(step) for step, _ in steps):
            finished[file] = file_status([counts for _, counts in steps])
    for case in run.listed("failed"):
        finished.pop(case.id, None)
    return finished


def filters_in(run: Run) -> dict[str, str]:
    """Find the -k of each file that the run narrowed. A file that several steps ran has one on each line."""
    if not any(map(keyword_of, run.record.steps)):
        return {}
    keywords = {file: {keyword_of(step) for step, _ in steps} - {""} for file, steps in _steps_by_file(run).items()}
    return {file: "\n".join(sorted(found)) for file, found in keywords.items() if found}


def runs_as_much(keyword: str | None, failed_under: str | None) -> bool:
    """Tell whether a file that runs with this -k can show that its failure under the other is over.

    A suite may narrow a file in the same way every night, and its failure must still be able to end.
    """
    return not keyword or keyword == failed_under


def ran_to_its_end(step: StepRecord) -> bool:
    """Tell whether a test command got through all its cases and reported them."""
    if step.unreported or step.lost_gpu:
        return False
    # A failed step has a message only if something went wrong that would have failed the file, had no case failed.
    return step.outcome in ("passed", "empty") or (step.outcome == "failed" and not step.message)


def file_status(parts: Sequence[Counts]) -> FileStatus:
    """Return the status of a file that ran to its end, from the counts of each step that ran a part of it."""
    if any(counts.failed for counts in parts):
        return "cases-failed"
    return "passed" if any(counts.executed for counts in parts) else "skipped"


def _steps_by_file(run: Run) -> dict[str, list[tuple[StepRecord, Counts]]]:
    """List the steps that ran each file, with the counts of that file's cases."""
    steps = {index: step for index, step in enumerate(run.record.steps) if step.kind == "tests"}
    by_file = defaultdict(list)
    for step in steps.values():
        by_file[step.file].append((step, step.counts))
    # An external suite's step can run a folder, and upstream's script chooses its own files. Only the cases name those.
    of_many_files = {index for index, step in steps.items() if step.external or step.test == "run_test"}
    if of_many_files:
        seen: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for case in run.results():
            if case.step in of_many_files:
                seen[file_of(case.id), case.step][case.status] += 1
        for (file, index), counts in seen.items():
            if file != steps[index].file:
                by_file[file].append((steps[index], Counts(**counts)))
    return by_file


def _is_worse(status: Status, other: str) -> bool:
    return other in BY_SEVERITY[: BY_SEVERITY.index(status)]
