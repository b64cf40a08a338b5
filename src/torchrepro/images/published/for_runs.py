"""Get the image for a command's --torch, or for the replay of a run that had one."""

import re
from dataclasses import replace
from functools import partial

from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.contents import inspect
from torchrepro.images.labels import COMMIT_LABEL, UNVERIFIED_LABEL, torch_of
from torchrepro.images.published.catalog import Catalog, builds_named, newest_cuda, wanted_kind
from torchrepro.images.published.install import Extras, Named, finished, remembered, shared_python, unusable
from torchrepro.images.published.names import TorchName, torch_named
from torchrepro.images.published.setting import in_setting
from torchrepro.images.published.uv import Unusable
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.plan import CHECKOUT, Mount
from torchrepro.model.record import CHECK, InstalledTorch
from torchrepro.model.run import Run
from torchrepro.upstream.checkout import check_out
from torchrepro.util.errors import UsageError
from torchrepro.util.state import folder_size
from torchrepro.util.text import first_line
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context

_ADD_CHECKOUT = Script("add_checkout.py", failure="Cannot add PyTorch's tests to the image {image}")
_SOURCE = Mount("source", "/torchrepro/source")
_PLAIN_PIN = re.compile(r"[A-Za-z0-9][\w.-]*==[\w.+!]+")


def say_once(context: Context, image: Image) -> InstalledTorch:
    """Tell the user what an image has, and return that."""
    torch = torch_of(image)
    assert torch
    line = f"Using torch {torch.version}, built for {torch.build}, on Python {torch.python}."
    context.workspace.once(line, partial(context.progress.say, line))
    return torch


def image_named(context: Context, name: TorchName, extras: Extras) -> Image:
    """Get the image of a name, and say what it has."""

    def make() -> Image:
        named = Named(context, name, Catalog(context, builds_named([name])))
        try:
            return named.image(partial(shared_python, context, [named], extras), extras)
        except Unusable as error:
            raise unusable(name.text, error.cause, extras) from None

    if context.options.python and name.kind in ("image", "environment"):
        raise UsageError(f"{name.text} has its own Python.", "Leave out --python.")
    if name.is_published and not name.is_newest:  # It means the same tomorrow, so no index has to be asked again.
        kind = wanted_kind(context, builds_named([name]))
        asked = (name.text, kind, kind == "CUDA" and newest_cuda(context), context.options.python, extras)
        image = remembered(context, asked, make)
    else:
        image = make()
    torch = say_once(context, image)
    return _with_tests(context, image, torch) if extras.for_tests else image


def _with_tests(context: Context, image: Image, torch: InstalledTorch) -> Image:
    """Add the sources of the commit that this torch was built from, unless the image has tests of its own."""
    contents = inspect(context, image, image.id)

    def make() -> Image:
        sha = context.mirror.resolve(contents.commit) if contents.commit else resolve(context, torch.version)
        context.progress.say(f"Checking out {sha[:12]}, for its tests")
        source = context.lease.scratch / f"source-{sha}"
        check_out(source, context.mirror.url, sha, context.is_trusted, submodules=False)
        arguments = (_SOURCE.target, CHECKOUT)
        placement, _ = run_script(context, image, _ADD_CHECKOUT, *arguments, mounts={_SOURCE: source}, keep=True)
        labels = {KIND_LABEL: "commit", COMMIT_LABEL: sha, UNVERIFIED_LABEL: "false" if contents.commit else "true"}
        return context.engine.snapshot(placement, {**image.labels, **labels}, folder_size(source))

    return image if contents.tests else remembered(context, (image.id, context.upstream), make)


def image_of_option(context: Context, extras: Extras) -> Image:
    assert context.options.torch
    name = torch_named(context.options.torch, context.workspace.cwd)
    if context.options.src and name.kind == "environment":
        raise UsageError("--src would have to change your environment, which is only read.", "Name its version.")
    return image_named(context, name, replace(extras, pip=tuple(dict.fromkeys((*extras.pip, *context.options.pip)))))


def in_setting_for(context: Context, run: Run | None, for_tests: bool) -> Context:
    """Choose the platform and the engine for --torch, or else for the replay of this run."""
    asked, torch = context.options.torch, run and run.record.image.torch
    recorded = [TorchName(torch.kind, torch.name)] if torch else []
    names = [torch_named(asked, context.workspace.cwd)] if asked else recorded

    def get(own: Context) -> Context:
        if not own.options.dry_run:
            _ = image_for_replay(own, run) if run else image_of_option(own, Extras(for_tests=for_tests))
        return own

    return in_setting(context, names, not for_tests, get)


def image_for_replay(context: Context, run: Run) -> Image:
    """Get the image for a run's steps: that of --torch with the run's own --pip, or else the run's."""
    torch, has_tests = run.record.image.torch, run.record.category != CHECK and not run.record.image.layer
    if context.options.torch:
        return image_of_option(context, Extras(torch.pip if torch and run.is_own else (), has_tests))
    assert torch
    return _image_of_run(context, run, torch)


def _image_of_run(context: Context, run: Run, torch: InstalledTorch) -> Image:
    """Find the image of a run with --torch, or make it again from the same packages.

    An environment is looked at anew, since it may have changed. The image's id then differs from the record's.
    """
    record = run.record
    may_be_here = run.is_own and torch.kind != "environment"
    if may_be_here and (image := finished(context, record.image.id)):
        return image
    # Somebody else's record may name versions on our indexes, and no address, file or image of this host.
    is_plain = torch.kind in ("release", "nightly") and all(map(_PLAIN_PIN.fullmatch, torch.pins))
    name = torch_named(torch.name, context.workspace.cwd) if run.is_own or is_plain else None
    if name is None or not (run.is_own or name.is_published):
        raise UsageError(
            f"Run {record.id} is not this host's own, so it may install only from an index, and no file, folder or"
            f" image. It used {first_line(torch.name)}.",
            "Name a PyTorch with --torch, and its packages with --pip.",
        )
    pip = torch.pip if run.is_own else tuple(pin for pin in torch.pins if not pin.startswith("torch="))
    python = None if torch.kind in ("image", "environment") else torch.python.rpartition(".")[0]
    pins = tuple(filter(_PLAIN_PIN.fullmatch, torch.pins))
    context = context.using(replace(context.options, python=python))
    return image_named(context, name, Extras(pip, torch.for_tests, pins=pins))
