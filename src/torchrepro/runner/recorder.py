"""Run steps and keep the record true at every moment, however the run ends."""

import hashlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from torchrepro.engine import facts
from torchrepro.engine.base import Placement
from torchrepro.engine.gpus import ACCESS_FIX, SELINUX_FIX, Allocation
from torchrepro.model.plan import Step, Volume
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import FORMAT, MAX_LISTED, Counts, ImageIdentity, Record, StepRecord, now
from torchrepro.model.run import Origin, Run, new_run_id
from torchrepro.runner import verdicts
from torchrepro.runner.monitor import monitoring
from torchrepro.runner.verdicts import StepVerdict
from torchrepro.upstream.output import pytestlog
from torchrepro.upstream.output.logscan import Log
from torchrepro.upstream.output.markers import Markers
from torchrepro.upstream.output.merging import merge
from torchrepro.upstream.output.results import Ending, Results
from torchrepro.util.errors import Cancelled, Conclusion, InfraError, TorchreproError
from torchrepro.util.process import Watch, redacted
from torchrepro.util.signals import shielded
from torchrepro.util.state import free_space, write_atomically
from torchrepro.workspace.actions import current_workflow_run, is_scheduled
from torchrepro.workspace.context import Context

SKIP_CODE = 125  # As for `git bisect run`. podman uses it too, but says so.
_SHORTEST_SECRET = 4
_NEARLY_FULL = 2**20
_MAX_SUMMARY = 2**15
_TIGHT = 4 * 2**30
_LIMITS_IGNORED = "podman ignored the limits: without root, they need cgroups v2."


def new_run(
    context: Context,
    category: str,
    sha: str,
    image: ImageIdentity,
    provenance: Provenance,
    gpus: Allocation | None = None,
) -> Run:
    """In memory only, until it is recorded."""
    run_id = new_run_id()
    dry_run = context.options.dry_run
    host = facts.describe_host(
        context.unchecked_engine,
        "" if dry_run else context.engine_version,
        gpus or Allocation(),
        context.gpus.driver if gpus and gpus.gpus else "",
    )
    record = Record(
        format=FORMAT,
        id=run_id,
        group=context.group,
        call=context.call,
        purpose=context.purpose,
        due=tuple(context.workspace.due),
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
        started=now(),
        tool=facts.describe_tool(),
        host=host,
    )
    record.provenance = provenance
    if not host.isolated:
        record.notes.append("The host engine ran this: it was not isolated, and no limit but the timeout applied.")
    return Run(context.home.runs / run_id, record, Origin.OWN)


class Recorder:
    def __init__(self, context: Context, run: Run) -> None:
        self.context = context
        self.run = run
        self.record = run.record
        self.stopped = False
        self._lock = threading.RLock()

    def add(self, step: Step) -> int:
        self.record.steps.append(StepRecord.of(step))
        return len(self.record.steps) - 1

    def show_as(self, index: int, command: list[str]) -> None:
        self.record.steps[index] = replace(self.record.steps[index], command=shlex.join(command))

    def place(self, step: Step) -> tuple[int, Placement]:
        """Add a test step, with its own container and folder of reports."""
        context, index = self.context, self.add(step)
        volumes: dict[Volume, Path] = {"reports": self.run.reports(index), "input": self.run.inputs}
        volumes |= context.suite_volumes
        name = f"torchrepro-{context.lease.owner}-{self.record.id[-6:]}-{index + 1}"
        placement = Placement(
            name, context.lease.owner, volumes, context.allocate(step.needs), secrets=context.secrets_for(step.kind)
        )
        self.show_as(index, context.unchecked_engine.command(step, placement))
        return index, placement

    def lacks_gpus(self, needed: int) -> bool:
        """If so, the run is concluded."""
        record, shortage = self.record, self.context.gpu_shortage(needed)
        if shortage:
            record.too_few_gpus = not self.context.gpus.broken
            record.conclusion, record.reason = Conclusion.SKIPPED if record.too_few_gpus else Conclusion.ERROR, shortage
        return bool(shortage)

    def pin(self, inputs: dict[str, bytes]) -> None:
        for name, content in inputs.items():
            write_atomically(self.run.inputs / name, content)
            self.record.inputs[name] = hashlib.sha256(content).hexdigest()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Ends with the record concluded and saved. Cancellation and infrastructure faults end up in it."""
        record = self.record
        self.context.lease.note_run(record.id)
        try:
            self.run.save()
            platform = self.context.config.platform
            with monitoring(self.run, platform.monitor_interval, platform.gpu.vendor if platform.gpu else None):
                yield
            if record.conclusion == Conclusion.RUNNING:
                record.conclusion, record.reason = verdicts.conclude(record)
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
                self.context.progress.side_by_side = False
                record.end_running_steps("cancelled" if record.conclusion == Conclusion.CANCELLED else "error")
                record.finished = now()
                self.run.save()

    def _save(self, index: int, step: StepRecord) -> StepRecord:
        with self._lock, shielded():
            self.record.steps[index] = step
            self.record.counts = sum((step.counts for step in self.record.steps), Counts())
            self.run.save()
        return self.record.steps[index]

    def execute(self, index: int, placement: Placement, launch: Callable[[Watch], int | None] | None = None) -> bool:
        """True if it passed."""
        self.observe(index, placement, launch)
        return self.record.steps[index].outcome == "passed"

    def observe(self, index: int, placement: Placement, launch: Callable[[Watch], int | None] | None = None) -> Results:
        """Run one step, by default in a container."""
        context, total = self.context, len(self.record.steps)
        step = self._save(index, replace(self.record.steps[index], outcome="running", started=now()))
        if step.kind in ("tests", "command"):
            self.run.reports(index).mkdir(parents=True, exist_ok=True)
        values = (os.environ[name].strip() for name in context.secrets_for(step.kind))
        secrets = [os.fsencode(value) for value in values if len(value) >= _SHORTEST_SECRET] + context.network.logins
        started = time.monotonic()
        try:
            with context.progress.step(step, index + 1, total) as output:
                watch = Watch(self.run.log(index), output, secrets)
                code = launch(watch) if launch else context.engine.run(step.planned(), placement, watch)
        except Cancelled:
            self._save(index, replace(step, outcome="cancelled", duration=round(time.monotonic() - started, 3)))
            raise
        finally:
            _make_safe(self.run.reports(index), secrets)
        duration = round(time.monotonic() - started, 3)
        with watch.log.open("rb") as log:
            markers = Markers(Log(log))
            verdict, results = self._judge(index, placement, markers, code)
            if (
                "Resource limits are not supported" in markers.log.text(0, 300)
                and _LIMITS_IGNORED not in self.record.notes
            ):
                self.record.notes.append(_LIMITS_IGNORED)
            hints = () if verdict.outcome in ("passed", "empty") else markers.hints()
        self.stopped |= verdict.stops_run
        with self._lock, shielded():
            self._keep(results)
            step = replace(
                step,
                outcome=verdict.outcome,
                message=verdict.message,
                exit_code=code,
                hints=hints,
                summary=_summary(self.run.reports(index), step.summaries),
                duration=duration,
                counts=results.counts(),
                unreported=results.unreported,
            )
            self._save(index, step)
        context.progress.step_ended(step, index + 1, total)
        return results

    def _judge(
        self, index: int, placement: Placement, markers: Markers, code: int | None
    ) -> tuple[StepVerdict, Results]:
        step, memory = self.record.steps[index], self.record.host.memory
        fault = self.context.engine.fault(code, markers.log.tail(1000)) if code and step.kind != "toolchain" else None
        if (
            step.kind == "command"
            and code == SKIP_CODE
            and not markers.log.tail(1000).rpartition("\n")[2].startswith("Error:")
        ):
            return StepVerdict("empty", "The command asked to skip this commit."), Results(index)
        verdict = verdicts.outside_cause(step, code, fault, memory)
        if code != 0 and self._is_disk_full(markers):
            verdict = StepVerdict("error", verdicts.DISK_FULL, stops_run=True)
        if step.kind == "tests":
            ending = Ending(code, verdicts.timeout_message(step) if code is None else "", verdict is not None)
            read = pytestlog.merge if step.external else merge
            results = read(index, step.file, self.run.reports(index), markers, ending)
            return verdict or verdicts.judge_tests(step, results, results.counts(), markers, code, memory), results
        if step.kind == "command":
            verdict = verdict or StepVerdict("timed-out" if code is None else "failed" if code else "passed")
        if step.kind == "libraries":
            verdict = verdict or verdicts.judge_libraries(markers, code)
        if step.kind == "gpu-count":
            access = self.context.config.platform.gpu
            fix = f"{ACCESS_FIX[access.vendor] if access else ''} {SELINUX_FIX}"
            verdict = verdict or verdicts.judge_gpu_count(markers, code, len(placement.gpus.gpus), fix)
        return verdict or verdicts.judge_build_step(step, markers, code, memory), Results(index)

    def _is_disk_full(self, markers: Markers) -> bool:
        """A test may print the words on a healthy host; and a container's files are freed when it ends."""
        free = free_space(self.run.path)
        return free < _NEARLY_FULL or (
            markers.mentions_full_disk() and min(free, self.context.engine.free_space()) < _TIGHT
        )

    def _keep(self, results: Results) -> None:
        with self._lock:
            if results.cases:
                self.run.add_results(results.cases.values())
            for case in results.cases.values():
                listed = {"failed": self.record.failures, "flaky": self.record.flaky}.get(case.status)
                if listed is not None and len(listed) < MAX_LISTED:
                    listed.append(replace(case, details=""))


def _make_safe(folder: Path, secrets: list[bytes]) -> None:
    """A test can leave a link to a host file, a pipe or a secret, where we and the artifact upload will read."""
    for path in list(folder.rglob("*")):
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            with suppress(OSError):
                path.unlink()
        elif (
            secrets
            and path.is_file()
            and (clean := b"".join(redacted([path.read_bytes()], secrets))) != path.read_bytes()
        ):
            write_atomically(path, clean)


def _summary(reports: Path, names: tuple[str, ...]) -> str:
    texts = []
    for name in names:
        try:
            with (reports / name).open(encoding="utf-8", errors="replace") as file:
                texts.append(file.read(_MAX_SUMMARY))
        except OSError:
            texts.append(f"The tests wrote no {name}.")
    return "\n".join(texts)[:_MAX_SUMMARY]
