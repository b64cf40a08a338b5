"""Find how long each test file takes, from earlier records or from a --durations file."""

import json
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from statistics import median

from torchrepro.model.testid import test_name
from torchrepro.store.baselines import runs_of_other_commits
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context

_RUNS = 5
_MAX_BYTES = 2**24


def learned_durations(context: Context, category: str, sha: str) -> dict[str, float]:
    """Take each file's median time over recent runs of other commits, or else the suite's figure."""
    samples = defaultdict(list)
    others = (run.record for run in runs_of_other_commits(context, category, sha))
    for record in islice(others, _RUNS):
        whole = [step for step in record.steps if step.kind == "tests" and "-k" not in step.argv]
        unfinished = {step.test for step in whole if step.outcome not in ("passed", "failed", "empty", "timed-out")}
        totals: Counter[str] = Counter()
        for step in whole:
            totals[step.test] += round(step.duration * 10)
        for test in totals.keys() - unfinished:
            samples[test].append(totals[test] / 10)
    return {**context.config.suite.known_durations, **{test: median(seconds) for test, seconds in samples.items()}}


def read_durations(path: Path) -> dict[str, float]:
    """Read a JSON file that maps test files to seconds."""
    fix = 'It should be JSON such as {"test_nn": 312.5}, of at most 16 MiB.'
    try:
        with path.open("rb") as file:
            listed = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", fix) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.", fix) from None
    if not isinstance(listed, dict):
        raise UsageError(f"{path}: its top level has no number of seconds.", fix)
    for name, seconds in listed.items():
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
            raise UsageError(f"{path}: {name[:100]} has no number of seconds.", fix)
    return {test_name(name): float(seconds) for name, seconds in listed.items()}
