"""Divide a command into Slurm jobs, and say how many GPUs each needs. This runs on the login node, which has none."""

from collections.abc import Iterable, Sequence

from torchrepro.answers.stored import load_answers
from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import Texts, as_texts
from torchrepro.cli.slurm.files import Job, Task
from torchrepro.cli.slurm.secrets import without_secrets
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.config.categories import requested_categories
from torchrepro.config.schema import Category
from torchrepro.model.plan import Needs
from torchrepro.model.record import BUILD
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect
from torchrepro.options.testing import BuildOptions
from torchrepro.store.attempts import run_to_resume
from torchrepro.store.lookup import find_runs
from torchrepro.triage.broken_build import is_broken_build
from torchrepro.triage.triage import triage_runs
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.commit import lasting_name, requested_commit
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import SANITY

LAST = "investigate"  # The job that ends a night.
FIRST = "build"  # The job that builds, and stores the plans of sharded categories.
_OURS = ("slurm", "sbatch", "shards", "investigate", "categories")
_MOST_SEARCHES = 16  # For each red job. Further causes share them.


def pinned(context: Context, name: str, arguments: Arguments) -> Arguments:
    """Replace each name that may mean something else by the time that a job starts, such as `main` or `last`."""
    if "gpus" in arguments:
        raise UsageError("With --slurm, it is Slurm that chooses the GPUs.", "Leave out --gpus.")
    if "shard" in arguments and "shards" in arguments:
        raise UsageError("--shard runs one part, and --shards all of them.", "Leave out one of the two.")
    if "shards" in arguments and (recorded := arguments.keys() & {"replay", "resume", "plan"}):
        raise UsageError(
            f"--{min(recorded)} runs recorded steps, so --shards cannot apply.", "Leave out one of the two."
        )
    category = arguments.get("category")
    if "resume" in arguments:
        return arguments | {"resume": run_to_resume(context, arguments["resume"], category).record.id}
    if arguments.get("replay") == "last":
        runs = find_runs(context, None, category)
        last = runs[-1].record  # It may be this very command's job, which is to be attached to.
        is_own = last.conclusion == Conclusion.RUNNING and last.replay_of
        return arguments | {"replay": last.replay_of if is_own else _name_of(runs)}
    if name in ("build", "test", "nightly"):
        is_fixed = arguments.keys() & {"image", "wheel", "replay", "plan"}
        return arguments if is_fixed else arguments | {"sha": lasting_name(context, requested_commit(context))}
    if _is_about_a_run(name, arguments) and arguments.get("run", "last") == "last":
        return arguments | {"run": _name_of(find_runs(context, None, category))}
    return arguments


def _name_of(runs: Sequence[Run]) -> str:
    last = runs[-1].record
    return last.id if len(runs) == 1 and not (last.merged_from or runs[0].is_missing) else last.group


def _is_about_a_run(name: str, arguments: Arguments) -> bool:
    return name != "bisect" or "run" in arguments or not arguments.keys() & {"good", "script", "command", "build"}


def jobs_for(context: Context, name: str, arguments: Arguments) -> list[Job]:
    """List a command's jobs, each after those that it waits for. `arguments` have been through `pinned`."""
    category, side_by_side = arguments.get("category"), arguments.get("jobs") or arguments.get("parallel") or 1
    alone = [Task(name, [_command(name, arguments, keeping=("investigate", "categories"))])]
    if name == "investigate":
        return _searches(context, arguments)
    if name == "build":
        return [Job(name, alone, compiles=True)]
    if "resume" in arguments:
        run = run_to_resume(context, arguments["resume"], category)
        context, request = context.for_run(run), run.record.request
        asked = [_gpus_of_category(context, one, None) for one in (request.categories if request else ())]
        return [Job(name, alone, max([*asked, len(run.record.host.gpus)]), run.record.is_build)]
    if "replay" in arguments:
        return [Job(name, alone, _gpus_of_runs(find_runs(context, arguments["replay"], category)))]
    if name in ("test", "nightly"):
        return _build_and_tests(context, name, arguments)
    if _is_about_a_run(name, arguments):
        runs = find_runs(context, arguments["run"], category)
        gpus = _gpus_of_runs([run for run in runs if run.record.counts.failed and "test" not in arguments] or runs)
    elif category:
        gpus = _gpus_of_category(context, category, 1)
    else:
        gpus = int(bool(context.config.platform.gpu) and any("cuda" in x.lower() for x in arguments.get("test", ())))
    return [Job(name, alone, gpus * side_by_side, compiles=name == "bisect" or "build" in arguments)]


def _command(name: str, arguments: Arguments, *left_out: str, keeping: Iterable[str] = ()) -> tuple[str, Texts]:
    dropped = {*_OURS, *left_out} - {*keeping}
    return name, without_secrets(as_texts({x: value for x, value in arguments.items() if x not in dropped}))


def _gpus(needs: Needs | Category) -> int:
    """Count the GPUs to ask for. A step that takes all gets its fewest, since a job for more would wait longer."""
    return max(needs.min_gpus, 1) if needs.max_gpus == "all" else needs.max_gpus


def _gpus_of_category(context: Context, name: str, jobs: int | None) -> int:
    if name == SANITY or not context.config.platform.gpu:
        return 0
    category = context.config.category(name)
    return _gpus(category) * (1 if category.max_gpus == "all" else jobs or category.jobs)


def _gpus_of_runs(runs: Sequence[Run]) -> int:
    """Count the GPUs that these runs' steps had, so that running them again gets as many."""
    return max((len(step.gpus) or _gpus(step.needs) for run in runs for step in run.record.steps), default=0)


def _build_and_tests(context: Context, name: str, arguments: Arguments) -> list[Job]:
    """Make a first job that needs no GPU, and then a job for each category, which is an array if it is sharded."""
    is_night = name == "nightly"
    categories = requested_categories(context.config, arguments.get("categories", ()) if is_night else ())
    categories = categories if is_night else [arguments.get("category") or categories[0]]
    if "project" in arguments:  # Its platform goes by the host, and each job has to have the same.
        arguments = arguments | {"platform": context.config.name}
    if is_night and not arguments.keys() & {"tier", "include"}:
        arguments = arguments | {"tier": "nightly"}
    builds = (is_night or "build" in arguments) and not ("image" in arguments and is_night and categories)
    if "build" in arguments and "image" in arguments:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    first = (
        [_command("build", {x: arguments[x] for x in COMMANDS["build"].options if x in arguments})] if builds else []
    )
    of_tests = ({"native_edits": "compile"} if builds and "src" in arguments else {}) | arguments
    done_first = ("build", "max_time", "parallel", *(BuildOptions.declared() if builds else ()))
    jobs = []
    for category in categories:
        own = of_tests | {"category": category}
        by_default = context.config.category(category).shards if is_night else 1
        if (count := 1 if category == SANITY else arguments.get("shards", by_default)) == 1:
            tasks = [Task(category, [_command("test", own, *done_first)])]
        else:
            first.append(_command("select", own | {"shards": count}, *done_first, "src", "env", keeping=["shards"]))
            planned = ["image", *(option for option in own if Effect.NEEDS_NEW_PLAN in OPTIONS[option].effect)]
            shards = [
                (at, _command("test", own | {"shard": (at, count)}, *done_first, *planned)) for at in _up_to(count)
            ]
            tasks = [Task(f"{category} {at}/{count}", [command], follows_plan=True) for at, command in shards]
        gpus = _gpus_of_category(context, category, arguments.get("jobs"))
        jobs.append(Job(f"test-{category}", tasks, gpus))
    if first:
        for job in jobs:
            job.after = [FIRST]
        jobs.insert(0, Job(FIRST, [Task("build" if builds else "plan", first)], compiles=builds))
    if "investigate" in arguments:
        jobs.append(_investigation(context, arguments, [job.name for job in jobs]))
    return jobs


def _up_to(count: int) -> range:
    return range(1, count + 1)


def _investigation(context: Context, arguments: Arguments, after: list[str]) -> Job:
    """Make the job that ends a night. Only then are the causes known, so it submits their searches itself."""
    # The records hold what --timeout and --memory did. Given again, they would apply to every commit that is tried.
    kept = {*COMMANDS["investigate"].options} - {"timeout", "memory"}
    own = {option: value for option, value in arguments.items() if option in kept} | {"run": context.group}
    command = _command("investigate", own, keeping=_OURS)
    return Job(LAST, [Task("investigate", [command])], after=after, needs_success=False)


def _searches(context: Context, arguments: Arguments) -> list[Job]:
    """Make an array for each red job, with a task for each of its causes that is still open."""
    runs = find_runs(context, arguments["run"], arguments.get("category"))
    red = [run for run in runs if run.record.counts.failed or is_broken_build(run.record)]
    jobs: list[Job] = []
    for run, triage in triage_runs(context, red, None, None, with_suspects=False) if red else ():
        record, stored = run.record, load_answers(context.for_run(run), run)
        closed = {answer.key for answer in (stored.answers if stored else ()) if not answer.is_open(run)}
        tests = {case.id for case in run.listed("failed") if case.key not in closed}
        tests = {BUILD} - closed if record.is_build else tests
        causes = [{*cause.tests} & tests for cause in (triage.causes if triage else ())]
        causes = [cause for cause in (*causes, tests.difference(*causes)) if cause]
        shares = [sorted(set().union(*causes[at::_MOST_SEARCHES])) for at in range(min(len(causes), _MOST_SEARCHES))]
        command = _command(
            "investigate", arguments | {"category": record.category, "platform": record.platform}, "push"
        )
        tasks = [Task(f"{record.category} cause {at}", [command], tests=share) for at, share in enumerate(shares, 1)]
        gpus = _gpus_of_runs([run]) * arguments.get("parallel", 1)
        jobs += [Job(f"search-{len(jobs)}", tasks, gpus, compiles=True)] if tasks else []
    return jobs
