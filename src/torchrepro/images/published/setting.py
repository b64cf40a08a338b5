"""Choose the platform and the engine for a PyTorch that exists already, where the user named none."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torchrepro.engine import choice
from torchrepro.engine.gpus import offered_by_cdi
from torchrepro.images.published.names import TorchName
from torchrepro.images.published.pythons import NoPythonImage
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.default_platform import wheel_platform
from torchrepro.workspace.gpus import host_gpus

T = TypeVar("T")


def _with_platform(context: Context) -> Context:
    return context.on_platform(context.options.platform or wheel_platform(context.workspace, context.options.gpus))


def _why_no_container(context: Context) -> str:
    """Say why no container engine of this host will do. It is empty if one will."""
    engine, access = context.workspace.once("container engine", choice.container_engine), context.config.platform.gpu
    if engine not in ("podman", "docker"):
        return "There is no podman or Docker here"
    needs_cdi = engine == "podman" and access and access.vendor == "nvidia" and host_gpus(context).usable
    if access and needs_cdi and not offered_by_cdi(access.cdi_kind):
        return "podman cannot reach the GPUs without a CDI file"
    return ""


def _on_host(context: Context) -> Context:
    return context.using(replace(context.options, engine="host"))


def in_setting(context: Context, names: Sequence[TorchName], is_own_check: bool, get: Callable[[Context], T]) -> T:
    """Call `get` in a context that can run these, and return its result. It should do no more than get their images.

    The host engine is taken unasked for the user's own environment, and for their own check if no container will do.
    """
    context, kinds = _with_platform(context), {name.kind for name in names}
    asked = context.options.engine
    if "environment" in kinds:
        if asked not in (None, "host") or "image" in kinds:
            raise UsageError("An environment runs only on the host, and not in a container.", "Name its version.")
        if not (asked or context.is_trusted):
            raise UsageError("These steps are not your own, and an environment runs on the host.", "Add --engine host.")
        return get(_on_host(context))
    if asked or "image" in kinds or not (is_own_check and context.is_trusted):
        return get(context)
    if not (cause := _why_no_container(context)):
        try:
            return get(context)
        except NoPythonImage as error:
            context.progress.warn(error.cause)
            cause = f"{context.engine.name} has no image with that Python"
    context.progress.warn(f"{cause}, so this runs on the host, with no isolation.")
    return get(_on_host(context))
