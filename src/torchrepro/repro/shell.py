"""Open a shell in the container of a recorded step, or in a commit's image."""

import dataclasses
import shlex
import sys
from pathlib import Path

from msgspec.structs import replace

from torchrepro.config.schema import Category
from torchrepro.images.edited import with_sources
from torchrepro.images.scripts import SCRIPTS_MOUNT, script_placement
from torchrepro.images.suite_layer import with_layer
from torchrepro.images.under_test import image_under_test
from torchrepro.model.plan import CHECKOUT, REPORTS, SUITE, Mount, Plan, Step, Volume
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.options.testing import LayerOptions
from torchrepro.probe.trials import make_scratch, step_of
from torchrepro.probe.user_files import UserFiles, split_launcher
from torchrepro.repro.cases import targets_in
from torchrepro.runner.recorder import Recorder
from torchrepro.runner.withholding import StepForms
from torchrepro.testing.plan import Planner
from torchrepro.testing.run import prepare_replay
from torchrepro.testing.start import note_differences, start_record
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import claim_gpus_for_shell, gpu_shortage, host_gpus
from torchrepro.workspace.secrets import given_secrets


def open_shell(context: Context, run: Run, case: Case | None, files: UserFiles | None = None) -> int:
    """Open a shell in which `repro` runs the case, or with none the first test command. Returns its exit code."""
    plan, image = prepare_replay(context, run)
    if shortage := gpu_shortage(context, plan.min_gpus):
        raise UsageError(shortage, "Use a host with more GPUs.")
    record = start_record(context, run.record.category, plan, image, purpose="repro", replayed=run.record).record
    recorder = Recorder(context, Run(context.lease.scratch / "shell", record))  # Nothing of it is kept.
    record.host = replace(record.host, secrets=tuple(given_secrets(context, "tests")))
    note_differences(recorder, run.record)
    step = next((step for step in plan.steps if step.kind in ("tests", "command")), None)
    if case:
        (target,) = targets_in(run, plan, [case])
        step = step_of(context, target, target.narrowest_scope)
    if step is None:
        raise UsageError(f"Run {run.record.id} has no test command.", "Name another run.")
    launcher, argv = split_launcher(step)
    if launcher and files:
        raise UsageError(f"Run {run.record.id} brings its own files.", "Leave out --file.")
    folder = "." if launcher else step.workdir
    ready = replace(step, env={**step.env, "REPRO_COMMAND": shlex.join(argv), "REPRO_FOLDER": folder})
    return _interact(recorder, ready, plan.inputs, files)


def open_shell_of_commit(context: Context, category: str | None, files: UserFiles | None = None) -> int:
    """Open a shell with the variables, limits and GPUs of a category. With none, it gets one GPU if there is one."""
    wanted_gpus = len(context.options.gpus) or min(1, len(host_gpus(context).usable))
    settings = context.config.category(category) if category else Category(min_gpus=wanted_gpus, max_gpus=wanted_gpus)
    if shortage := gpu_shortage(context, settings.min_gpus):
        raise UsageError(shortage, "Use a host with more GPUs.")
    image = image_under_test(context, for_tests=bool(category))
    if context.options.project:
        image = with_layer(context, image, LayerOptions())
    image = with_sources(context, image)
    image_env = image.contents.env if image.contents else {}
    planner = Planner(context.config, settings, context.options, image.runnable, image_env=image_env)
    step = Step(name="shell", kind="tests", image=image.runnable, argv=("bash",), workdir=CHECKOUT, needs=planner.needs)
    step = replace(step, workdir=SUITE) if context.options.project else step
    has_checkout = context.options.project or (image.contents and image.contents.tests)
    mounts = () if has_checkout else (Mount("reports", REPORTS, writable=True),)  # That gives it its working folder.
    step = replace(step, env=planner.env, needs=replace(step.needs, mounts=mounts))
    record = start_record(context, category or "shell", Plan((step,)), image, purpose="repro").record
    return _interact(Recorder(context, Run(context.lease.scratch / "shell", record)), step, {}, files)


def _interact(recorder: Recorder, step: Step, inputs: dict[str, bytes], files: UserFiles | None) -> int:
    context = recorder.context
    shell = replace(
        step,
        argv=(*split_launcher(step)[0], "bash", "--rcfile", f"{SCRIPTS_MOUNT.target}/shell.bashrc", "-i"),
        needs=replace(step.needs, mounts=(*step.needs.mounts, SCRIPTS_MOUNT)),
    )
    if files:
        shell = files.around(shell)
    recorder.pin(inputs | (files.inputs if files else {}))
    forms = StepForms.of(context, shell)
    volumes: dict[Volume, Path] = {"reports": recorder.run.path / "reports", "input": recorder.run.inputs}
    placement = dataclasses.replace(
        script_placement(context, "shell", volumes | context.make_suite_volumes()),
        gpus=claim_gpus_for_shell(context, step.needs),
        given_secrets=forms.values,
        interactive=True,
        tty=sys.stdin.isatty() and sys.stdout.isatty(),
    )
    make_scratch(placement)
    return context.prepare_engine().interact(forms.runnable, placement)
