"""Choose the tests of a run that a command is about."""

from collections.abc import Sequence
from dataclasses import replace

from torchrepro.model.plan import Plan
from torchrepro.model.record import CHECK, Case
from torchrepro.model.run import Run
from torchrepro.model.testid import EXTERNAL, case_of, file_of, join_id, test_name
from torchrepro.model.testnames import Fit, NamedTest, is_for_a_device, read_name
from torchrepro.options.runs import CaseOptions
from torchrepro.probe.trials import Target, target_of
from torchrepro.results.signature import tells_its_error
from torchrepro.results.status import results_in
from torchrepro.store.lookup import find_runs
from torchrepro.triage.triage import tests_that_are
from torchrepro.util.errors import UsageError, suggest
from torchrepro.workspace.context import Context


def tests_of_run(
    context: Context, name: str | None, category: str | None, wanted: CaseOptions
) -> list[tuple[Run, list[Case]]]:
    """Find the runs that a RUN argument names, each with its chosen cases."""
    runs = find_runs(context, name, category)
    tests = [run for run in runs if not run.record.is_build]
    if not tests:
        raise UsageError(
            f"Run {runs[0].record.id} is a build, with no tests.", f"Repeat it with:\n  {runs[0].record.reproduce}"
        )
    wanted = with_ids(wanted, tests)
    chosen = [(run, chosen_cases(context.for_run(run), run, wanted)) for run in tests]
    check_all_found(wanted.test, tests, [case for _, cases in chosen for case in cases])
    return chosen


def with_ids(wanted: CaseOptions, runs: Sequence[Run]) -> CaseOptions:
    """Replace each name of --test with the id of the test that it fits in these runs."""
    files = {step.file for run in runs for step in run.record.steps if step.kind == "tests"}

    def id_of(text: str) -> str:
        name = read_name(text)
        if name.id in files:
            return name.id
        known = {case.id for run in runs for case in run.results()}
        if any(file.startswith(EXTERNAL) for file in files):
            return _in_suite(text, name, known | files)
        if file_of(name.id) in files:
            # Any other id that the run lacks may be new in --src, or have been lost in a crash.
            fit, ids = name.loosened.best_among(filter(is_for_a_device, known))
            lacks_device = fit == Fit.SAME and name.id not in known and len(name.loosened.terms) > 1
            return name.only(text, fit, ids, "in that run") if lacks_device else name.id
        if not name.terms:
            return _as_imported(name.id, known) or name.id
        fit, ids = name.best_among(known)
        if name.id and not name.accepts(fit):
            return name.id  # `check_all_found` says that its file did not run.
        return name.only(text, fit, ids, "in that run")

    return replace(wanted, test=tuple(dict.fromkeys(map(id_of, wanted.test))))


def _in_suite(text: str, name: NamedTest, known: set[str]) -> str:
    """Find a test of an external suite. Its path was read as PyTorch's, which put test/ in place of its start."""
    text, every_file = text.removeprefix("test/"), set(map(file_of, known))
    path, case = test_name(name.file or file_of(name.id)).removeprefix(EXTERNAL), case_of(name.id)
    if name.id in known | every_file:
        return name.id
    files = [file for file in sorted(every_file) if test_name(file).endswith(f"/{path}")]
    files = [file for file in files if test_name(file) == EXTERNAL + path or f"/test/{path}" in file] or files
    if ids := [join_id(file, case) for file in files if name.id and (not case or join_id(file, case) in known)]:
        return name.only(text, Fit.SAME, ids, "in that run")
    if name.file or not name.terms:  # It names a file, so no other will do.
        if not files:
            raise UsageError(f"'{text}' names no file of the suite in that run.", suggest(EXTERNAL + path, every_file))
        name = (name if name.terms else name.loosened)._replace(file="")
        known = {test for test in known if file_of(test) in files}
    return name.only(text, *name.best_among(known), "in that run")


def _as_imported(test: str, known: set[str]) -> str | None:
    """Find a test in the file that imports it. PyTorch prints test/jit/test_x.py, which runs in test/test_jit.py."""
    file, case = file_of(test), case_of(test)
    folder, is_inside, _ = file.removeprefix("test/").partition("/")
    ids = [other for other in known if other.startswith(f"test/test_{folder}") and case and case_of(other) == case]
    return ids[0] if is_inside and len(ids) == 1 else None


def chosen_cases(context: Context, run: Run, options: CaseOptions) -> list[Case]:
    """Choose what --test names, or else the failures. With --flaky, the newly flaky tests are added."""
    record = run.record
    if record.category == CHECK:  # It has one, which is worth repeating however it ended.
        return list(run.results())
    if options.test:
        named = [
            c for c in run.results() if c.id in options.test or (c.status == "failed" and file_of(c.id) in options.test)
        ]
        troubled = {case.id for case in named if case.status in ("failed", "flaky")}
        cases = [case for case in named if case.status in ("failed", "flaky") or case.id not in troubled]
        steps = {step.file: index for index, step in enumerate(record.steps) if step.kind == "tests"}
        # A case may be new in --src, or have been lost in a crash.
        unseen = [test for test in options.test if not any(case.id.startswith(test) for case in cases)]
        cases += [Case(test, "skipped", (), steps[file_of(test)]) for test in unseen if file_of(test) in steps]
        return [case for case in cases if 0 <= case.step < len(record.steps)]
    cases = run.listed("failed")
    if options.flaky and record.flaky:
        wanted = tests_that_are(context, run, "newly_flaky", "possibly_order_dependent")
        cases += [case for case in run.listed("flaky") if case.key in wanted]
    return cases


def check_all_found(tests: Sequence[str], runs: Sequence[Run], cases: Sequence[Case]) -> None:
    """Refuse a --test whose file the runs did not run."""
    for test in tests:
        if not any(case.id.startswith(test) for case in cases):
            files = {step.file for run in runs for step in run.record.steps if step.test}
            file = file_of(test)
            raise UsageError(f"That run did not run {file}.", suggest(file, files))


def targets_in(run: Run, plan: Plan, cases: Sequence[Case]) -> list[Target]:
    """Make targets of a run's cases. They take the plan's steps, which are checked and name this host's image."""
    # An older record's list has only the wrapper of some errors, and its results have their tracebacks.
    wrapped = {case.key for case in cases if not tells_its_error(case)}
    whole = results_in(run, wrapped) if wrapped else {}
    cases = [found if isinstance(found := whole.get(case.key), Case) else case for case in cases]
    return [target_of(case, plan.steps[case.step], run.record.steps[case.step].outcome) for case in cases]
