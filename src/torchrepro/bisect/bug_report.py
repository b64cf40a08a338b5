"""What a reader of a bug report needs to see the failure with no torchrepro: a plain command, and the environment."""

import shlex
from collections.abc import Sequence

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.questions import Question
from torchrepro.images.contents import inspect
from torchrepro.model.testid import EXTERNAL, TestId
from torchrepro.model.variables import plain_variables, shell_prefix, split_variables
from torchrepro.probe.trials import Target
from torchrepro.upstream import runtest
from torchrepro.workspace.gpus import gpus_on_idle_host, host_gpus

_PACKAGES = ("torch", "triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm", "numpy")


def plain_command(target: Target, scope: str, env: Sequence[str], is_script: bool) -> str:
    """Make the command that runs a target from the root of a checkout."""
    step = target.step
    test = TestId.parse(target.id)
    if is_script:
        line = shlex.join(["python", target.id] if target.id.endswith(".py") else [f"./{target.id}"])
    elif step.kind == "command":
        line = split_variables(target.id)[1]
    elif step.external:
        node = target.id if scope == "alone" else test.file
        line = shlex.join(["python", "-m", "pytest", node.removeprefix(EXTERNAL)])
    elif scope == "file" or not test.case or target.variant:  # Only run_test.py sets a backend up.
        line = shlex.join(runtest.command(step.test)[:4])
    else:
        with_unittest, with_pytest = runtest.plain_commands([target.id])
        line = shlex.join(with_unittest if test.classes and not test.parameters else with_pytest)
    shown = {name: value for name, value in step.env.items() if name.startswith("PYTORCH_")} | plain_variables(env)
    return " ".join([*shell_prefix(shown), line])


def environment_of(bisection: Bisection, question: Question) -> dict[str, str]:
    """Describe the bad end's image, and this host."""
    context, host, step = bisection.context, bisection.recorder.record.host, question.target.step
    stored_images = bisection.stored_images
    image = stored_images.image_of(question.bad) if stored_images.has_looked_for(question.bad) else None
    packages = inspect(context, image, image.id).packages if image else {}
    gpus = [gpu.model for gpu in gpus_on_idle_host(context, step.needs).gpus]
    facts = {
        "Platform": context.config.name,
        "Commit": question.bad.sha,
        **{name: packages.get(f"pip:{name}", "") for name in _PACKAGES},
        "GPU": ", ".join(f"{gpus.count(model)} x {model}" for model in dict.fromkeys(gpus)),
        "Driver": host_gpus(context).driver if gpus else "",
        "CPU": host.cpu,
        "Kernel": f"{host.kernel} {host.machine}".strip(),
    }
    return {name: value for name, value in facts.items() if value}
