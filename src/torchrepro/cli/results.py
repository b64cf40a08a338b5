"""Define what a command returns, and choose its exit code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from torchrepro.model.record import Counts
from torchrepro.model.run import Run
from torchrepro.options.workspace import ExitOptions
from torchrepro.runner.conclusion import is_spare_shard
from torchrepro.util import signals
from torchrepro.util.errors import EXIT_CODES, Conclusion, worst

_BY_SEVERITY = (0, 4, 1, 3, 2)


@dataclass(frozen=True)
class Result:
    """A command's exit code, its JSON document, and the runs that it made."""

    exit_code: int
    document: dict[str, Any]
    runs: tuple[Run, ...] = ()


def worst_code(codes: Sequence[int]) -> int:
    """Return the most severe exit code. A signal's outranks all others."""
    return max(codes, key=lambda code: _BY_SEVERITY.index(code) if code in _BY_SEVERITY else code, default=0)


def exit_code(run: Run, options: ExitOptions, dry_run: bool) -> int:
    """Return a run's exit code, after the --allow-* options."""
    record = run.record
    if record.conclusion == Conclusion.CANCELLED:
        signal = signals.received()
        return 128 + signal if signal else EXIT_CODES[record.conclusion]
    is_allowed = (
        dry_run
        or (record.conclusion == Conclusion.SKIPPED and is_spare_shard(record))
        or (options.allow_failures and record.conclusion == Conclusion.FAILURE)
        or (options.allow_skip and record.too_few_gpus and record.conclusion == Conclusion.SKIPPED)
    )
    return 0 if is_allowed else EXIT_CODES[record.conclusion]


def several(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the JSON document of several runs of one call."""
    records = [run.record for run in runs]
    return {
        "id": records[0].group,
        "conclusion": worst(record.conclusion for record in records),
        "platform": records[0].platform,
        "sha": records[0].sha,
        "counts": msgspec.to_builtins(sum((record.counts for record in records), Counts())),
        "failures": msgspec.to_builtins([case for record in records for case in record.failures]),
        "runs": [run.document() for run in runs],
    }
