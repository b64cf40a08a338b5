"""Carry out a command with --slurm: queue its jobs or attach to them, follow them, and add up what they found.

A task counts only if it wrote its own result and Slurm let it end. Anything else is an error, whatever its exit code.
"""

import os
import shutil
from collections.abc import Callable, Sequence

from torchrepro.answers.stored import gather_answers
from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import CommandResult
from torchrepro.cli.results import Result, exit_code, several, worst_code
from torchrepro.cli.resume import resume_line
from torchrepro.cli.slurm.files import Call
from torchrepro.cli.slurm.follow import Followed, Follower
from torchrepro.cli.slurm.jobs import FIRST, jobs_for, pinned
from torchrepro.cli.slurm.submit import earlier_call, folder_for, submit
from torchrepro.cli.summary import show_commands, show_run, styled, table
from torchrepro.cli.terminal import Terminal
from torchrepro.engine.lease import declare_ended
from torchrepro.model.run import Run
from torchrepro.options.workspace import ExitOptions
from torchrepro.slurm.commands import number
from torchrepro.store.local import open_local
from torchrepro.store.lookup import find_runs
from torchrepro.store.pending import drop_pending
from torchrepro.upstream.edits import find_edits
from torchrepro.util import signals
from torchrepro.util.errors import Cancelled, Conclusion, InfraError, TorchreproError, UsageError
from torchrepro.util.state import locked
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.workspace import Share

RunHere = Callable[[Arguments], Result]
_GREEN = (Conclusion.SUCCESS, Conclusion.SKIPPED)


def run_in_slurm(
    context: Context, terminal: Terminal, name: str, arguments: Arguments, scripts: dict[str, str], here: RunHere
) -> Result:
    """Run a command as Slurm jobs. `here` runs it in this process instead."""
    workspace = context.workspace
    if "src" in arguments and workspace.find_edits is not find_edits:
        raise UsageError(
            "A Slurm job cannot read --src from your machine.", "Copy it to the cluster, and log in there."
        )
    arguments = pinned(context, name, arguments)
    if context.options.dry_run:
        for job in jobs_for(context, name, arguments):
            after = f", after {' and '.join(job.after)}" if job.after else ""
            terminal.say(
                f"Slurm job {job.name}: {plural(len(job.tasks), 'task')}, {plural(job.gpus, 'GPU')} each{after}."
            )
        return here(arguments)
    folder = folder_for(context, name, arguments)
    with locked(folder, terminal.say):
        if call := earlier_call(folder):
            terminal.say(f"Attaching to {_named(call)}, which the same command submitted.")
            drop_pending(context)
            workspace.id, workspace.group = call.id, call.group
        else:
            shutil.rmtree(folder, ignore_errors=True)
            jobs, cwd = jobs_for(context, name, arguments), os.fsencode(workspace.cwd)
            call = Call(workspace.id, workspace.group, cwd, scripts, workspace.planned_jobs, context.planned_here, jobs)
            if jobs:
                submit(context, folder, call, arguments.get("sbatch", ()))
                terminal.say(f"Submitted {_named(call)}. If you lose this terminal, the same command attaches again.")
    follower = Follower(terminal, call, folder)
    if not follower.follow():
        raise Cancelled(signals.received() or 0)
    with signals.passed_on():
        ending = _Ending(context, terminal, follower.tasks)
        if name == "investigate":
            shares = [task.files.path("answers") for task in follower.tasks]
            for run in find_runs(context, arguments["run"], arguments.get("category")):
                gather_answers(context.for_run(run), run, shares)
        shutil.rmtree(folder, ignore_errors=True)
    return ending.of_investigation(arguments, here) if name == "investigate" else ending.result(name, arguments)


def _named(call: Call) -> str:
    return f"Slurm job{'s' if call.jobs[1:] else ''} {', '.join(number(job.id) for job in call.jobs)}"


class _Ending:
    """What the tasks left behind."""

    def __init__(self, context: Context, terminal: Terminal, tasks: Sequence[Followed]) -> None:
        self.context, self.terminal = context, terminal
        self.results: list[tuple[Followed, CommandResult]] = []
        self.runs: list[Run] = []
        self.errors: list[TorchreproError] = []
        for task in tasks:
            has_stopped = self.errors or any(run.record.conclusion != Conclusion.SUCCESS for run in self.runs)
            if task.job.after == [FIRST] and task.job.needs_success and has_stopped and not task.files.attempts():
                continue  # Its build failed, or there is an error already.
            self._read(task)

    def _read(self, task: Followed) -> None:
        home, attempts = self.context.home, task.files.attempts()
        for attempt in attempts:
            declare_ended(home, attempt.lease)
        last = attempts[-1] if attempts else None
        codes = [one.exit_code for one in (*last.results, last.error) if one] if last else []
        if last and last.has_ended and task.status.ran_to_its_end and max(codes, default=0) <= 128:
            self.results += [(task, result) for result in last.results]
            ids = [run["id"] for result in last.results for run in result.runs]
            if last.error:
                kind = UsageError if last.error.exit_code == UsageError.exit_code else InfraError
                self.errors.append(kind(last.error.cause, last.error.fix))
        else:
            ids = [run_id for attempt in attempts for run_id in attempt.runs][-1:]
            self.errors.append(_cut_off(task, has_started=bool(attempts)))
        if task.job.name != "investigate":
            self.runs += [open_local(home, home.runs / x) for x in ids if (home.runs / x / "run.json").exists()]

    def _code(self, codes: Sequence[int]) -> int:
        if received := signals.received():
            return 128 + received
        return worst_code([*codes, *(error.exit_code for error in self.errors)])

    def _with_errors(self, result: Result) -> Result:
        """Show the errors, and keep the document from reading as anything but an error."""
        for text in dict.fromkeys(map(str, () if signals.received() else self.errors)):
            self.terminal.warn(text)
        if not self.errors:
            return result
        conclusion = Conclusion.CANCELLED if signals.received() else Conclusion.ERROR
        document = result.document | {"conclusion": conclusion, "reason": self.errors[0].cause}
        return Result(result.exit_code, document, result.runs)

    def result(self, name: str, arguments: Arguments) -> Result:
        own = [result for task, result in self.results if task.job.name != "investigate"]
        if self.errors and not self.runs:
            signals.raise_if_cancelled()
            raise self.errors[0]
        codes, runs = [result.exit_code for result in own], self.runs
        document = own[-1].document if own else runs[-1].document()
        if name in ("test", "nightly") and not arguments.keys() & {"resume", "shard"}:
            runs = self._with_shards_added_up()
            exits = ExitOptions.of(arguments)
            codes += [exit_code(run, exits, False) for run in runs if run.record.conclusion == Conclusion.ERROR]
            document = several(runs) if name == "nightly" else runs[-1].document()
        for found in (result for task, result in self.results if task.job.name == "investigate"):
            document["investigation"] = found.document
        for record in (run.record for run in self.runs if run.record.is_unfinished and run.record.request):
            show_commands(self.terminal, "To resume:", f"{resume_line(record, self.context.options)} --slurm")
        return self._with_errors(Result(self._code(codes), document, tuple(runs)))

    def _with_shards_added_up(self) -> list[Run]:
        """Return one run for each job, and show what no single task could."""
        runs = []
        for category in dict.fromkeys(run.record.category for run in self.runs):
            own = [run for run in self.runs if run.record.category == category]
            if own[0].record.shard:
                own = find_runs(self.context.without_registry(), own[0].record.group, category)
                show_run(self.terminal, own[-1])
            runs.append(own[-1])
        if len(runs) > 2:
            rows = table("Job", "Conclusion", "Run")
            for record in (run.record for run in runs):
                rows.add_row(record.category, styled(record.conclusion), record.id)
            self.terminal.show("", rows)
        return runs

    def of_investigation(self, arguments: Arguments, here: RunHere) -> Result:
        """Show and push the answers of all the searches, and search nothing more."""
        signals.raise_if_cancelled()
        self.context.workspace.share = Share(frozenset())
        try:
            result = here(arguments)
        finally:
            self.context.workspace.share = None
        parts = [part for _, part in self.results]
        spent = {key: sum(part.document[key] for part in parts) for key in ("compiles", "probes")}
        self.errors += [InfraError(part.document["reason"]) for part in parts if part.exit_code]
        document = result.document | spent | {"out_of_budget": any(part.document["out_of_budget"] for part in parts)}
        return self._with_errors(Result(self._code([result.exit_code]), document))


def _cut_off(task: Followed, has_started: bool) -> InfraError:
    state = "ended" if task.status.state == "FORGOTTEN" else f"ended as {task.status.state}"
    cause = (
        f"Slurm job {task.key} ({task.task.title}) {state}, before it had {'finished' if has_started else 'started'}."
    )
    fixes = {
        "TIMEOUT": "Ask for more time, as with --sbatch=--time=12:00:00.",
        "OUT_OF_MEMORY": "Ask for more memory, as with --sbatch=--mem=64G.",
        "FAILED": "" if has_started else "Check that the nodes share this state folder, this checkout and its Python.",
    }
    return InfraError(cause, fixes.get(task.status.state, ""))
