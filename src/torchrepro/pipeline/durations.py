"""How long each test file takes, learned from earlier records."""

from collections import Counter, defaultdict
from itertools import islice
from statistics import median

from torchrepro.pipeline.context import Context
from torchrepro.pipeline.history import recent_runs

_RUNS = 5


def learned_durations(context: Context, category: str, sha: str) -> dict[str, float]:
    """From other commits only, so that one shard's own record does not change what the next shard computes."""
    samples = defaultdict(list)
    others = (run.record for run in recent_runs(context, category) if run.record.sha != sha)
    for record in islice(others, _RUNS):
        whole = [step for step in record.steps if step.kind == "tests" and "-k" not in step.argv]
        unfinished = {step.test for step in whole if step.outcome not in ("passed", "failed", "empty", "timed-out")}
        totals: Counter[str] = Counter()
        for step in whole:
            totals[step.test] += round(step.duration * 10)
        for test in totals.keys() - unfinished:
            samples[test].append(totals[test] / 10)
    return {**context.config.suite.known_durations, **{test: median(seconds) for test, seconds in samples.items()}}
