"""Run build and test jobs, and show each as it ends. build, test, sanity and nightly share this."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torchrepro.cli.results import Result, exit_code, worst_code
from torchrepro.cli.resume import resume_line, resumed, with_request
from torchrepro.cli.summary import show_commands, show_dry_run, show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.images.published.names import NEWEST_RELEASE
from torchrepro.images.under_test import with_setting
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect, given
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions
from torchrepro.store.runs import RunStore
from torchrepro.testing.nightly import build_then_test
from torchrepro.testing.run import run_recorded
from torchrepro.triage.known_failures import load_known
from torchrepro.triage.quarantine import allowance_for
from torchrepro.util.errors import Cancelled, Conclusion, InfraError, UsageError
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context


def show_runs(context: Context, terminal: Terminal, runs: Iterable[Run], exits: ExitOptions) -> Result:
    """Run the jobs by reading `runs`, and push and show each as it ends. The JSON document is the last run's."""
    dry_run, codes = context.options.dry_run, []
    known = load_known(context.config) if exits.allow_known else None  # A mistake in the file shows before the tests.
    with _then_resume_line(context, terminal) as ended:
        for run in runs:
            ended.append(run)
            if context.options.push and not dry_run and run.record.conclusion != Conclusion.CANCELLED:
                codes.append(try_to_publish(context, terminal, run))
            allowance = None
            if known is not None and run.record.conclusion == Conclusion.FAILURE and not run.record.is_build:
                allowance = allowance_for(run, known)
            if dry_run:
                show_dry_run(terminal, run)
            else:
                show_run(terminal, run, allowance)
            codes.append(0 if allowance and allowance.is_granted else exit_code(run, exits, dry_run))
    return Result(worst_code(codes), ended[-1].document(), tuple(ended))


@contextmanager
def _then_resume_line(context: Context, terminal: Terminal) -> Iterator[list[Run]]:
    """Print how to resume the runs that are added to the list, if they are unfinished.

    That includes a fault or a signal between two of them, as during a push.
    """
    runs: list[Run] = []
    is_cut_short = False
    try:
        yield runs
    except (Cancelled, InfraError, OSError):
        is_cut_short = True
        raise
    finally:
        if runs and runs[-1].record.request and not context.workspace.node:  # A Slurm job resumes with the others.
            last, request = runs[-1].record, runs[-1].record.request
            failed_build = last.is_build and last.conclusion == Conclusion.FAILURE
            has_next = not failed_build and request.categories[-1:] not in ((), (last.category,))
            if (is_cut_short and has_next) or any(run.record.is_unfinished for run in runs):
                show_commands(terminal, "To resume:", resume_line(last, context.options))


def try_to_publish(context: Context, terminal: Terminal, run: Run) -> int:
    """Push a run, and return an exit code. A registry that is down loses no result and stops no later category."""
    try:
        RunStore(context).publish(run)
    except InfraError as error:
        again = f"`torchrepro report {run.record.id} --push` tries again."
        terminal.warn(f"Run {run.record.id} was not pushed. {error}\n{again}")
        return error.exit_code
    return 0


def run_tests(
    context: Context,
    terminal: Terminal,
    category: str | None,
    building: BuildOptions,
    options: PlanOptions,
    how: RunOptions,
    exits: ExitOptions,
) -> Result:
    """Run, replay or resume the tests of one category. Only --resume and a project need no category."""
    if how.resume:
        again = resumed(context, "test", how.resume, category, building, options, how, exits)
        return show_runs(again.context, terminal, again.runs, again.exits(terminal))
    category = category or requested_categories(context.config, ())[0]
    asked = context.options
    names_torch = asked.torch or asked.sha or asked.image or asked.platform or asked.patch or how.build or how.replay
    if asked.project and not (names_torch or how.plan or context.planned_here):
        context = context.using(replace(asked, torch=NEWEST_RELEASE.text))
    _check(context, building, options, how)
    if how.replay is None:
        context = with_request(with_setting(context), "test", [category], building, options, how, exits)
        return show_runs(context, terminal, build_then_test(context, [category], building, options, how), exits)
    from torchrepro.store.lookup import find_runs

    (run,) = find_runs(context, how.replay, category)
    named = context.options.sha
    if (
        named
        and not run.record.sha.startswith(named.lower())
        and resolve(context.for_run(run), named) != run.record.sha
    ):
        raise UsageError(f"Run {run.record.id} is of commit {run.record.sha[:12]}.", "Leave out --sha.")
    context = with_request(with_setting(context.for_run(run), run), "test", [category], building, options, how, exits)
    replayed = (run_recorded(context, recorded, how) for recorded in [run])  # It starts after show_runs' own checks.
    return show_runs(context, terminal, replayed, exits)


def _check(context: Context, building: BuildOptions, options: PlanOptions, how: RunOptions) -> None:
    """Refuse options that cannot apply to this run."""
    if how.build and context.options.image:
        raise UsageError(
            "--image names a finished image, so there is nothing to build.", "Leave out --image, or skip the build."
        )
    if (unused := building.given()) and not (how.build or context.planned_here):
        raise UsageError(f"{unused[0]} applies to a build, and this command makes none.", "Add --build.")
    others = given(Effect.NEEDS_NEW_PLAN, options, how, context.options)
    if how.replay:
        others += [name for name in how.given() if name in ("--shard", "--plan")]
    if others and (how.replay or how.plan):
        recorded = "--replay" if how.replay else "--plan"
        raise UsageError(f"{recorded} runs recorded steps, so {others[0]} cannot apply.", "Leave out one of the two.")
