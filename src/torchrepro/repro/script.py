"""Run a check of the user's own once, on one PyTorch, with a record that can be replayed."""

from dataclasses import replace

import msgspec

from torchrepro.images.published.for_runs import image_named
from torchrepro.images.published.install import Extras, with_packages
from torchrepro.images.published.names import NEWEST_RELEASE, torch_named
from torchrepro.images.published.setting import in_setting
from torchrepro.images.stored import NamedImage
from torchrepro.images.suite_layer import with_layer
from torchrepro.images.under_test import ImageUnderTest, image_under_test, torch_under_test
from torchrepro.model.plan import Plan
from torchrepro.model.record import CHECK
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions
from torchrepro.options.testing import LayerOptions
from torchrepro.probe.checks import UserCheck, plain_step
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.runner.parallel import run_steps
from torchrepro.testing.start import start_record
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically
from torchrepro.workspace.commit import lasting_name
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import pinned_options
from torchrepro.workspace.reproduce import line_of


def _image(context: Context, check: UserCheck) -> tuple[Context, ImageUnderTest]:
    """Get the image of --torch, or else of a platform's commit, or else of the newest release."""
    options = context.options
    extras = Extras(options.pip, requires_python=check.needed.python)
    if not options.torch and (options.sha or options.image or options.platform):
        if options.python:
            raise UsageError("--python applies to --torch.", "Add --torch, or leave it out.")
        tested = image_under_test(context)
        if extras.pip and not options.project:  # Those are installed with it.
            image = with_packages(context, NamedImage(context, tested.identity.id).obtain(), extras.pip)
            tested = torch_under_test(context, image)
        return context, tested
    name = torch_named(options.torch, context.workspace.cwd) if options.torch else NEWEST_RELEASE
    return in_setting(context, [name], True, lambda own: (own, torch_under_test(own, image_named(own, name, extras))))


def _again(asked: Context, used: Context, image: ImageUnderTest, options: BisectOptions) -> str:
    """Write the line that runs the check again, with names that will mean the same tomorrow."""
    torch, where = image.identity.torch, asked.options
    if torch and (where.torch or not (where.sha or where.image or where.platform)):
        where = replace(where, torch=torch.name)
    elif not where.image:
        where = replace(where, sha=lasting_name(used, image.sha))
    return line_of(
        "run",
        *filter(None, [options.script]),
        *replace(options, script=None).words(),
        *pinned_options(used, where).repeated(),
    )


def run_check(asked: Context, check: UserCheck, options: BisectOptions) -> Run:
    """Run the check, with a GPU if this host has one and the torch can use it."""
    context, image = _image(check.with_its_packages(asked), check)
    image = with_layer(context, image, LayerOptions()) if check.in_project else image
    assert image.contents
    is_for_gpu = str(image.contents.torch.accelerator) != "CPU"
    step = check.target(plain_step(context, is_for_gpu, image.runnable, image.contents.env)).step
    steps = [msgspec.structs.replace(step, name=check.name)]
    if step.needs.max_gpus:  # A script that asks whether CUDA is available would pass on the CPU.
        steps.insert(0, gpu_count_step(step, context.config.platform.gpu))
    plan = Plan(tuple(steps), check.files.inputs if check.files else {})
    recorder = start_record(context, CHECK, plan, image, filtered=True)
    recorder.record.reproduce = _again(asked, context, image, options)
    placed = [recorder.place(step) for step in plan.steps]
    with recorder.recording():
        recorder.pin(plan.inputs)
        write_atomically(recorder.run.path / "packages.json", msgspec.json.encode(image.contents.packages))
        if not recorder.lacks_gpus(plan.min_gpus):
            run_steps(recorder, placed, [placed[0][1].gpus])
    return recorder.run
