"""How often the real bisection is right on made-up histories, and what it spends, beside plain bisection."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean

from benchmarks._harness import Bench, Measurement
from benchmarks._histories import Case, History, Moment, investigate, plain_bisection, unconfirmed
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.search.posterior import Tally

SEEDS = range(1000)
SEEDS_RUN_AGAIN = range(200)
WRONG_BLAME = 1.5
BLAME_WITH_NO_CULPRIT = 0.5
STEADY = Case()
STEADY_RECORDS = (Tally(good=7), Tally(bad=3))  # A week of passes, and a failure in each of run_test.py's processes.
# With the percentage of answers that may be other than right.
CASES = {
    "Always fails": (STEADY, 1),
    "Always fails, from a run": (Case(recorded=STEADY_RECORDS), 1),
    "Fails 50%": (Case((0.0, 0.5)), 1),
    "Fails 50%, from a run that looks steady": (Case((0.0, 0.5), recorded=STEADY_RECORDS), WRONG_BLAME),
    "30% everywhere": (Case((0.3, 0.3)), 1),
    "Fails 20%": (Case((0.0, 0.2)), 3),
    "50% over 5%": (Case((0.05, 0.5)), 3),
    "42% over 3.5%": (Case((0.035, 0.42)), 3),  # The rates above are on the search's grid, and these are not.
    "The swap fails 1 in 5": (Case(swap_fails=0.2), 1),
    "Switched on": (Case(switched_on=True), 1),
    "Commits overlap": (Case(overlap=0.02), 1),
    "Fixed elsewhere, and broken again": (Case(broke_before=True), 1),
}
# Each outage lasts 1 to 30 runs. A search that has seen no failure ends after 30, so a later one would be missed.
NO_CULPRIT = {
    "Half of all imports fail, and 20% of the rest": Case((0.2, 0.2), bad_imports=0.5),
    "One import in five fails, and 5% of the rest": Case((0.05, 0.05), bad_imports=0.2),
    "An outage": Case((0.0, 0.0), outage_starts=30),
    "An outage, after a run that looks steady": Case((0.0, 0.0), outage_starts=30, recorded=STEADY_RECORDS),
    "An outage, and 30% everywhere": Case((0.3, 0.3), outage_starts=60),
}


def _truth(history: History) -> list[int]:
    return [history.culprit] if history.rates[0] < history.rates[1] else []


def _is_right(history: History, answer: Answer) -> bool:
    truth = _truth(history)
    return (answer.verdict, list(answer.commits)) == ("culprit" if truth else "flaky", truth)


def _blames_wrongly(history: History, answer: Answer) -> bool:
    return bool(answer.commits) and not set(_truth(history)) & set(answer.commits)


def _percent(outcomes: Iterable[bool]) -> float:
    return 100 * fmean(outcomes)


def _compiles(name: str, moments: list[Moment], limit: float | None, more: str = "") -> Measurement:
    basis = f"{fmean(moment.runs for moment in moments):.0f} test runs{more}"
    return Measurement(name, fmean(moment.compiles for moment in moments), limit, "compiles", basis)


def _run_again(name: str, case: Case, may_miss: float) -> Iterator[Measurement]:
    """The same bisection on its own stored verdicts, which is what a resume repeats at most."""
    repeats, misses = [], []
    for history in map(case.history, SEEDS_RUN_AGAIN):
        _, first = investigate(history)
        history.resume()
        _, again = investigate(history)
        repeats.append(Moment(again.answer, again.compiles - first.compiles, again.runs))
        misses.append(not _is_right(history, again.answer))
    yield Measurement(f"{name}: not right when run again", _percent(misses), may_miss, "%", "")
    yield _compiles(f"{name}: run again", repeats, 0 if case == STEADY else None)


def _with_no_culprit() -> Iterator[Measurement]:
    """A suspect on the way and a range count as blame too. Every other history runs two probes side by side."""
    for name, case in NO_CULPRIT.items():
        rows = [investigate(replace(case, lanes=1 + seed % 2).history(seed)) for seed in SEEDS]
        blamed = _percent(bool(first.answer.commits or last.answer.commits) for first, last in rows)
        basis = f"{fmean(last.runs for _, last in rows):.0f} test runs"
        yield Measurement(f"{name}: a commit is blamed", blamed, BLAME_WITH_NO_CULPRIT, "%", basis)


def measure(bench: Bench) -> Iterator[Measurement]:
    yield from _with_no_culprit()
    for name, (case, may_miss) in CASES.items():
        rows = [(history, *investigate(history)) for history in map(case.history, SEEDS)]
        plain = [(history, *plain_bisection(history)) for history in map(case.history, SEEDS)]
        plain_misses = _percent([commit] != _truth(history) for history, commit, _ in plain)

        misses = _percent(not _is_right(history, last.answer) for history, _, last in rows)
        yield Measurement(f"{name}: not right", misses, may_miss, "%", f"plain bisection {plain_misses:.1f}%")
        wrong = _percent(_blames_wrongly(history, last.answer) for history, _, last in rows)
        wrong_at_first = _percent(_blames_wrongly(history, first.answer) for history, first, _ in rows)
        yield Measurement(f"{name}: wrong blame", wrong, WRONG_BLAME, "%", f"first answer {wrong_at_first:.1f}%")
        if wrong_at_first > WRONG_BLAME and not (case.switched_on or case.broke_before):  # Those have two commits.
            suspects = [(history, unconfirmed(history)) for history in map(case.history, SEEDS)]
            wrong = _percent(answer is not None and _blames_wrongly(history, answer) for history, answer in suspects)
            yield Measurement(f"{name}: wrong blame with --no-confirm", wrong, WRONG_BLAME, "%", "")

        if case == STEADY:
            python = [first for history, first, _ in rows if not history.native[history.culprit]]
            yield _compiles(f"{name}: to a Python suspect", python, 0, f"; {len(python)} histories")
        yield _compiles(f"{name}: to the first answer", [row[1] for row in rows], 2.7 if case == STEADY else None)
        against = f"; plain bisection {fmean(builds for *_, builds in plain):.2f} of each"
        yield _compiles(f"{name}: confirmed", [row[2] for row in rows], 3.2 if case == STEADY else None, against)
        if case == STEADY:
            runs = [last.runs for *_, last in rows]
            yield Measurement(f"{name}: confirmed in", fmean(runs), None, "runs", f"at most {max(runs)}")
        yield from _run_again(name, case, may_miss)
