"""The GPU gate: a step before and after the tests, which proves that torch can use exactly the GPUs that it got.

A GPU that torch cannot use turns its tests into skips, which would look green. So the gate makes a tensor on each GPU
that torch sees, and compares their number with the job's. If either fails, the run is an `error`.
"""

import re

from msgspec.structs import replace

from torchrepro.config.schema import GpuAccess
from torchrepro.model.plan import Step
from torchrepro.results.tracebacks import last_exception
from torchrepro.util.units import plural

# Until CUDA has started, torch counts through NVML, which also lists GPUs that CUDA cannot use.
_SCRIPT = (
    "import torch; count = torch.DEVICE.device_count(); "
    "[torch.ones(1, device=f'DEVICE:{gpu}').item() for gpu in range(count)]; "
    "print('GPUs:', count)"
)
_TIMEOUT = 600
_CANNOT_START = "Check that the driver is new enough for this torch, and that any fabric manager is running."
_TOO_MANY = "Tests would use GPUs that are not theirs. Check the CDI spec, and any *_VISIBLE_DEVICES in the env."


def _argv(access: GpuAccess | None) -> tuple[str, ...]:
    return "python", "-c", _SCRIPT.replace("DEVICE", access.device if access else "cuda")


def gpu_count_step(like: Step, access: GpuAccess | None) -> Step:
    """Make the gate, with the image, variables and GPUs of the step `like`."""
    needs = replace(like.needs, timeout=_TIMEOUT, mounts=())
    return Step(name="count GPUs", kind="gpu-count", image=like.image, argv=_argv(access), env=like.env, needs=needs)


def with_current_gate(step: Step, access: GpuAccess | None) -> Step:
    """Give a recorded gate this release's command. It checks this host, so the record's is not used."""
    return replace(step, argv=_argv(access)) if step.kind == "gpu-count" else step


def gpu_problem(output: str, code: int | None, granted: int, access_fix: str) -> str:
    """Say why the gate failed, or return an empty string if it passed."""
    counted = re.search(r"^GPUs: (\d+)$", output, re.MULTILINE)
    if code != 0 or counted is None:
        error = "It did not answer in time." if code is None else last_exception(output)
        return f"torch could not make a tensor on each GPU. {error}\n{output}\n{_CANNOT_START}\n{access_fix}"
    seen = int(counted[1])
    if seen != granted:
        fix = access_fix if seen < granted else _TOO_MANY
        return f"The step was given {plural(granted, 'GPU')}, and torch sees {seen}.\n{fix}"
    return ""
