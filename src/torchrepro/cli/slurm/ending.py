"""Add up what a command's Slurm jobs left behind.

A task counts only if it wrote its own result and Slurm let it end. Anything else is an error, whatever its exit code.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import CommandResult
from torchrepro.cli.results import Result, exit_code, several, worst_code
from torchrepro.cli.slurm.files import Call
from torchrepro.cli.slurm.follow import Followed
from torchrepro.cli.slurm.jobs import FIRST, LAST
from torchrepro.cli.slurm.resume import slurm_resume_line
from torchrepro.cli.summary import show_commands, show_overview, show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.engine.lease import declare_ended
from torchrepro.model.run import Run
from torchrepro.options.workspace import ExitOptions
from torchrepro.store.local import open_local
from torchrepro.store.lookup import find_runs
from torchrepro.util import signals
from torchrepro.util.errors import EXIT_CODES, Conclusion, InfraError, TorchreproError, UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import command_line
from torchrepro.workspace.workspace import Share

RunHere = Callable[[Arguments], Result]


class Ending:
    """What the tasks left behind. It notes in the call whether that can be resumed, and which tasks are done."""

    def __init__(self, context: Context, terminal: Terminal, call: Call, tasks: Sequence[Followed]) -> None:
        self.context, self.terminal, self.call = context, terminal, call
        self.results: list[tuple[Followed, CommandResult]] = []
        self.runs: list[Run] = []
        self.errors: list[TorchreproError] = []
        self.not_investigated: TorchreproError | None = None
        has_no_build = False
        for task in tasks:
            if has_no_build and task.job.name != LAST and not task.files.attempts():
                continue  # Slurm has dropped it, and the first job says why.
            errors, runs = self._read(task)
            if task.job.name == LAST:
                self.not_investigated = errors[0] if errors else None
                continue
            self.errors += errors
            self.runs += runs
            if task.job.name == FIRST:
                has_no_build = bool(errors) or any(run.record.conclusion != Conclusion.SUCCESS for run in runs)
            if errors or any(run.record.is_unfinished for run in runs):
                call.is_cut_off = call.command in ("test", "nightly")
            elif task.files.index not in task.job.done:
                task.job.done.append(task.files.index)
        call.is_cut_off &= bool(self.runs)

    def _read(self, task: Followed) -> tuple[list[TorchreproError], list[Run]]:
        home, attempts = self.context.home, task.files.attempts()
        errors: list[TorchreproError] = []
        for attempt in attempts:
            declare_ended(home, attempt.lease)
            for run_id in attempt.runs:
                self.context.lease.note_run(run_id)  # So --on takes it back to the user.
        last = attempts[-1] if attempts else None
        codes = [one.exit_code for one in (*last.results, last.error) if one] if last else []
        if last and last.has_ended and task.status.ran_to_its_end and max(codes, default=0) <= 128:
            self.results += [(task, result) for result in last.results]
            ids = [run["id"] for result in last.results for run in result.runs]
            if last.error:
                kind = UsageError if last.error.exit_code == UsageError.exit_code else InfraError
                errors.append(kind(last.error.cause, last.error.fix))
        else:
            ids = [run_id for attempt in attempts for run_id in attempt.runs][-1:]
            errors.append(_cut_off(task, has_started=bool(attempts)))
        return errors, [open_local(home, home.runs / x) for x in ids if (home.runs / x / "run.json").exists()]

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

    def result(self, arguments: Arguments) -> Result:
        name, own = self.call.command, [(task, result) for task, result in self.results if task.job.name != LAST]
        if self.errors and not self.runs:
            signals.raise_if_cancelled()
            raise self.errors[0]
        # That a shard had no test to run says nothing of its job.
        skipped = EXIT_CODES[Conclusion.SKIPPED]
        codes = [one.exit_code for task, one in own if not (task.task.follows_plan and one.exit_code == skipped)]
        runs, document = self.runs, own[-1][1].document if own else self.runs[-1].document()
        if name in ("test", "nightly") and "shard" not in arguments:
            runs, exits = self._with_shards_added_up(), ExitOptions.of(arguments)
            sums = [run for run in runs if run.record.merged_from or run.record.conclusion == Conclusion.ERROR]
            if "resume" not in arguments:  # Each task has reported its own failures, which --allow-known may let pass.
                sums = [run for run in sums if run.record.conclusion != Conclusion.FAILURE]
            codes += [exit_code(run, exits, False) for run in sums]
            document = several(runs) if name == "nightly" else runs[-1].document()
        for found in (result for task, result in self.results if task.job.name == LAST):
            document["investigation"] = found.document
        if self.not_investigated and not (self.errors or signals.received()):
            self.terminal.warn(f"The night was not investigated. {self.not_investigated}")
        if self.call.is_cut_off:
            line = slurm_resume_line(self.call, self.runs[-1].record.id, self.context.options)
            show_commands(self.terminal, "To resume:", line)
        return self._with_errors(Result(self._code(codes), document, tuple(runs)))

    def _with_shards_added_up(self) -> list[Run]:
        """Return one run for each job, and show what no single task could."""
        runs = []
        for category in dict.fromkeys(run.record.category for run in self.runs):
            own = [run for run in self.runs if run.record.category == category]
            if own[0].record.shard:
                own = find_runs(self.context.without_registry(), own[0].record.group, category)
                record, options = own[-1].record, self.context.options
                where = replace(options, platform=record.platform)
                words = where.words("platform", "suite", "registry", "config_dir", "on")
                record.reproduce = command_line(category, [*words, "--replay", record.id, "--slurm"])
                show_run(self.terminal, own[-1])
            runs.append(own[-1])
        show_overview(self.terminal, runs)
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
