"""Run steps, and save the record before and after each, so that it is true however the run ends."""

import dataclasses
import hashlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchrepro.engine import facts
from torchrepro.engine.base import Placement
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.unmasked import Unmasked, remove_links
from torchrepro.model.plan import Step, Volume
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import FORMAT, Case, ImageIdentity, Record, StepRecord, now
from torchrepro.model.run import Origin, Run, StepSaver, new_run_id
from torchrepro.runner.conclusion import conclude
from torchrepro.runner.monitor import monitoring
from torchrepro.runner.withholding import StepForms
from torchrepro.util.errors import Cancelled, Conclusion, InfraError, TorchreproError
from torchrepro.util.masking import Mask
from torchrepro.util.process import Watch
from torchrepro.util.signals import shielded
from torchrepro.util.state import write_atomically
from torchrepro.util.text import without_credentials
from torchrepro.util.units import plural
from torchrepro.workspace.actions import current_workflow_run, is_scheduled
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import claim_gpus, gpu_shortage, gpus_on_idle_host, has_lost_gpu, host_gpus
from torchrepro.workspace.secrets import secrets_for

if TYPE_CHECKING:
    from torchrepro.results.cases import Results

_LIMITS_IGNORED = "podman ignored the limits: without root, they need cgroups v2."


def changed_words(files: Sequence[str]) -> str:
    return f"{plural(len(files), 'file')}: {', '.join(files[:3])}{' and others' if files[3:] else ''}"


def new_run(
    context: Context,
    category: str,
    sha: str,
    image: ImageIdentity,
    provenance: Provenance,
    gpus: Allocation | None = None,
) -> Run:
    """Make a run with no steps. Nothing is written until a `Recorder` records it."""
    run_id = new_run_id()
    dry_run = context.options.dry_run
    host = facts.describe_host(
        context.engine,
        "" if dry_run else context.engine_version(),
        gpus or Allocation(),
        host_gpus(context).driver if gpus and gpus.gpus else "",
    )
    record = Record(
        format=FORMAT,
        id=run_id,
        group=context.group,
        call=context.call,
        purpose=context.purpose,
        planned_jobs=tuple(context.workspace.planned_jobs),
        conclusion=Conclusion.SKIPPED if dry_run else Conclusion.RUNNING,
        reason="This is a dry run." if dry_run else "",
        scheduled=is_scheduled(),
        workflow_run=current_workflow_run(),
        category=category,
        sha=sha,
        image=image,
        platform=context.config.name,
        suite=context.config.other_suite,
        registry=context.registry.repository if context.registry else "none",
        config_dir=str(context.options.config_dir) if context.options.config_dir else None,
        started=now(),
        request=context.request,
        tool=facts.describe_tool(),
        host=host,
    )
    record.provenance = provenance
    record.notes += filter(None, [context.engine.note])
    if changed := [] if dry_run else context.engine.changed_files():
        record.provenance = provenance.joined(Provenance(sha_unverified=True))
        record.notes.append(f"This container is no longer as its image has it, in {changed_words(changed)}.")
    return Run(context.home.runs / run_id, record, Origin.OWN)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunToParse(Run):
    """A run whose log is the unmasked one. A secret may also be a word that the test runner prints."""

    log_file: Path

    def log(self, index: int) -> Path:
        return self.log_file


@dataclasses.dataclass(frozen=True)
class FinishedStep:
    """A step that has run: its place in the record, how it ended, and its test results."""

    index: int
    record: StepRecord
    results: "Results"


def _mask_results(results: "Results", mask: Mask) -> None:
    for case in results.cases.values():
        case.message, case.details = mask.text(case.message), mask.text(case.details)
    results.also_wrong, results.runner_fault = mask.text(results.also_wrong), mask.text(results.runner_fault)
    for _, one_try in results.tries:
        _mask_results(one_try, mask)


class Recorder:
    """Adds steps to one run, runs them, and keeps its record up to date."""

    def __init__(self, context: Context, run: Run) -> None:
        self.context = context
        self.run = run
        self.record = run.record
        self.stopped = False
        self.earlier: list[Case] = []  # What failed in steps that were cut off, and now run again.
        self._forms: dict[int, StepForms] = {}
        self._saver = StepSaver(run)
        self._has_claimed = False
        self._lock = threading.RLock()

    def add(self, step: Step) -> int:
        """Add a step to the record without its secrets, and return its index. No step enters by another way."""
        forms, record = StepForms.of(self.context, step), self.record
        with self._lock:
            index = len(record.steps)
            self._forms[index] = forms
            record.steps.append(replace(StepRecord.of(forms.stored), withheld=forms.stored.argv != forms.runnable.argv))
        lacking = [] if record.replay_of else forms.lacking  # A replay lists them among its differences.
        for name in lacking:
            note = f"This runs without {name}, whose value no record holds. Give it with --env."
            if note not in record.notes:
                record.notes.append(note)
                self.context.progress.warn(note)
        return index

    def show_as(self, index: int, command: list[str]) -> None:
        """Store the command line that is shown for a step, without its secrets."""
        forms = self._forms[index]
        stored = {f"{name}={value}": f"{name}={forms.stored.env[name]}" for name, value in forms.values.items()}
        words = (without_credentials(stored.get(word, word)) for word in command)
        self.record.steps[index] = replace(self.record.steps[index], command=shlex.join(words))

    def place(self, step: Step) -> tuple[int, Placement]:
        """Add a test step, with its own container and folder of reports. Its GPUs are settled when it runs."""
        context, index = self.context, self.add(step)
        volumes: dict[Volume, Path] = {"reports": self.run.reports(index), "input": self.run.inputs}
        volumes |= context.make_suite_volumes()
        name = f"torchrepro-{context.lease.owner}-{self.record.id[-6:]}-{index + 1}"
        placement = Placement(
            name,
            context.lease.owner,
            volumes,
            gpus_on_idle_host(context, step.needs),
            secrets=secrets_for(context, step.kind),
            given_secrets=self._forms[index].values,
        )
        self.show_as(index, context.engine.command(self._forms[index].shown, placement))
        return index, placement

    def claim(self, slots: Sequence[Allocation], at_least: int = 1) -> dict[Allocation, Allocation]:
        """Claim GPUs until the run ends, so that its GPU counts and its timings are all of the same devices."""
        record = self.record
        self._has_claimed |= bool(slots[0].gpus)
        kind = "repro" if record.purpose == "repro" else record.category
        return claim_gpus(self.context, slots, at_least, f"{kind} run {record.id}")

    def _on_claimed_gpus(self, index: int, placement: Placement) -> Placement:
        gpus = self.claim([placement.gpus])[placement.gpus]
        placement = dataclasses.replace(placement, gpus=gpus)
        self.show_as(index, self.context.engine.command(self._forms[index].shown, placement))
        self.record.steps[index] = replace(self.record.steps[index], gpus=tuple(gpu.identity for gpu in gpus.gpus))
        return placement

    def lacks_gpus(self, needed: int) -> bool:
        """Tell whether the host has too few GPUs, and if so conclude the run."""
        record, shortage = self.record, gpu_shortage(self.context, needed)
        if shortage:
            record.too_few_gpus = not host_gpus(self.context).broken
            record.conclusion, record.reason = Conclusion.SKIPPED if record.too_few_gpus else Conclusion.ERROR, shortage
        return bool(shortage)

    def pin(self, inputs: dict[str, bytes]) -> None:
        """Copy the files that steps mount into the run, so that a replay gets the same bytes."""
        for name, content in inputs.items():
            write_atomically(self.run.inputs / name, content)
            with self._lock:
                self.record.inputs[name] = hashlib.sha256(content).hexdigest()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Conclude and save the record when the block ends. Cancellations and faults end up in it."""
        record = self.record
        self.context.lease.note_run(record.id)
        if record.request:
            self.context.lease.note_request(record.request.id)
        try:
            self.pin(self.context.patch_files)
            self.run.save()
            platform = self.context.config.platform
            with monitoring(self.run, platform.monitor_interval, platform.gpu.vendor if platform.gpu else None):
                yield
            if record.conclusion == Conclusion.RUNNING:
                record.conclusion, record.reason = conclude(record)
        except Cancelled as cancelled:
            record.conclusion, record.reason = Conclusion.CANCELLED, str(cancelled)
        except (InfraError, OSError) as error:
            record.conclusion, record.reason = Conclusion.ERROR, str(error)
        except BaseException as error:
            is_ours = isinstance(error, TorchreproError)
            record.conclusion, record.reason = Conclusion.ERROR, str(error) if is_ours else repr(error)
            raise
        finally:
            with shielded():
                if self._has_claimed:  # A build inside a bisect leaves the bisect its GPUs.
                    self.context.workspace.claims.release()
                self.context.progress.side_by_side = False
                record.end_running_steps("cancelled" if record.conclusion == Conclusion.CANCELLED else "error")
                record.reason, record.finished = without_credentials(record.reason), now()
                self.run.save()

    def _save(self, index: int, step: StepRecord) -> StepRecord:
        with self._lock, shielded():
            self.record.counts += step.counts - self.record.steps[index].counts
            self.record.steps[index] = step
            self._saver.save(index)
        return self.record.steps[index]

    def mask(self, index: int) -> Mask:
        """Gather the secrets that must not stay in a step's log or reports."""
        context, forms = self.context, self._forms[index]
        of_host = (os.environ[name] for name in secrets_for(context, forms.stored.kind))
        return Mask([*of_host, *forms.secrets, *context.network.logins, *context.engine.secrets()])

    def _unmasked(self, index: int) -> Unmasked:
        return Unmasked.of(self.context.lease.scratch, self.record.id, self.run.label(index))

    def log_to_parse(self, index: int) -> Path:
        """Find a step's unmasked log. It may hold secrets, so any text from it must go through `mask`."""
        return log if (log := self._unmasked(index).log).exists() else self.run.log(index)

    @contextmanager
    def _masking(self, index: int, placement: Placement, mask: Mask) -> Iterator[tuple[Placement, Path | None]]:
        """Yield a placement and a log outside the run's folder, and copy masked reports in afterwards."""
        reports, unmasked = self.run.reports(index), self._unmasked(index)
        try:
            if not mask or "reports" not in placement.volumes:
                yield placement, None
                return
            unmasked.prepare(reports, mask)
            volumes = {**placement.volumes, "reports": unmasked.reports}
            yield dataclasses.replace(placement, volumes=volumes), unmasked.log
        finally:
            with shielded():
                unmasked.copy_masked(reports)
                remove_links(reports)

    def execute(self, index: int, placement: Placement, launch: Callable[[Watch], int | None] | None = None) -> bool:
        """Run one step, and return whether it passed."""
        return self.observe(index, placement, launch).record.outcome == "passed"

    def observe(
        self,
        index: int,
        placement: Placement,
        launch: Callable[[Watch], int | None] | None = None,
        gives_up: Callable[[Path], bool] | None = None,
    ) -> FinishedStep:
        """Run one step, and return it as it ended. `launch` runs it in place of the engine. `gives_up` is `Watch`'s."""
        from torchrepro.runner.ending import read_ending  # A dry run does without the readers of results.

        context, total = self.context, len(self.record.steps)
        if placement.gpus.gpus:  # Before any clock starts.
            placement = self._on_claimed_gpus(index, placement)
        step = self._save(index, replace(self.record.steps[index], outcome="running", started=now()))
        if step.kind in ("tests", "command"):
            self.run.reports(index).mkdir(parents=True, exist_ok=True)
        forms, mask = self._forms[index], self.mask(index)
        started = time.monotonic()
        try:
            with (
                self._masking(index, forms.placed(placement), mask) as (private, unmasked_log),
                context.progress.step(step, index + 1, total) as output,
            ):
                watch = Watch(self.run.log(index), output, mask.secrets, unmasked_log, gives_up)
                code = launch(watch) if launch else context.prepare_engine().run(forms.runnable, private, watch)
        except Cancelled:
            self._save(index, replace(step, outcome="cancelled", duration=round(time.monotonic() - started, 3)))
            raise
        duration = round(time.monotonic() - started, 3)
        if code is None and duration < step.needs.timeout and gives_up:  # The record has the time that it was given.
            step = self._save(index, replace(step, needs=replace(step.needs, timeout=max(int(duration), 1))))
        to_parse = _RunToParse(self.run.path, self.record, self.run.origin, log_file=self.log_to_parse(index))
        ending = read_ending(context, to_parse, index, placement, code, self.earlier)
        verdict, results = ending.verdict, ending.results
        if mask:
            _mask_results(results, mask)
        if ending.limits_ignored and _LIMITS_IGNORED not in self.record.notes:
            self.record.notes.append(_LIMITS_IGNORED)
        self.stopped |= verdict.stops_run
        # The count after the tests shows this too, unless the run is cut off before it and the host reboots.
        lost_gpu = step.kind == "tests" and self.record.request is not None and has_lost_gpu(context, placement.gpus)
        with self._lock, shielded():
            self._keep(results)
            step = replace(
                step,
                outcome=verdict.outcome,
                message=mask.text(verdict.message),
                exit_code=code,
                hints=ending.hints,
                summary=ending.summary,
                duration=duration,
                counts=results.counts(),
                unreported=results.unreported,
                lost_gpu=lost_gpu,
            )
            self._save(index, step)
        context.progress.step_ended(step, index + 1, total)
        return FinishedStep(index, step, results)

    def _keep(self, results: "Results") -> None:
        with self._lock:
            if results.cases:
                self.run.add_results(results.cases.values())
            self.record.list_cases(results.cases.values())
