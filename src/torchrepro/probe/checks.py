"""Turn --script or --command, a check of the user's own, into a target."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from torchrepro.config.schema import Category
from torchrepro.engine.gpus import Inventory
from torchrepro.model.plan import BAD_IF, CHECKOUT, REPORTS, SUITE, SUITE_LAYER, Mount, Step
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.idle_script import refuse_if_idle
from torchrepro.probe.inline import Needed, needed_by
from torchrepro.probe.trials import Target
from torchrepro.probe.user_files import UserFiles
from torchrepro.testing.plan import Planner
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus

_IN_PROJECT = ("python", "-B", f"{SUITE_LAYER}/scripts/project.py", "start")  # It fails if the project does not build.
_CODE_OR_MODULE = re.compile(r"-[A-Za-z]*[cm]")


@dataclass(frozen=True)
class UserCheck:
    """A script or command of the user's own, with the files that it needs."""

    name: str  # It goes into bug reports, so it has no folder of this host.
    argv: tuple[str, ...]
    files: UserFiles | None
    bad_if: str | None = None
    needed: Needed = field(default_factory=Needed)
    in_project: bool = False

    def with_its_packages(self, context: Context) -> Context:
        """Return a context whose --pip also has what the script says that it needs."""
        own = [package for package in self.needed.packages if package not in context.options.pip]
        options = dataclasses.replace(context.options, pip=(*own, *context.options.pip))
        return dataclasses.replace(context, options=options, has_inline_packages=bool(own))

    def target(self, like: Step) -> Target:
        """Make the check's target, with the limits and variables of a test's step."""
        step = replace(like, name="command", kind="command", argv=self.argv, workdir=CHECKOUT, test="")
        if self.in_project:
            step = replace(step, argv=(*_IN_PROJECT, *self.argv), workdir=SUITE, external=False)
        if self.bad_if:  # As part of the step, it is in the record and in the key of stored verdicts.
            step = replace(step, env={**step.env, BAD_IF: self.bad_if})
        if self.files:
            step = self.files.around(step)
        elif _runs_code_or_module(self.argv) and not self.in_project:
            # In the checkout's root, `python -c` would import the source folder and not the installed torch.
            step = replace(step, env={**step.env, "PYTHONSAFEPATH": "1"})
        return Target(self.name, replace(step, must_execute=False))


def plain_step(
    context: Context,
    is_for_gpu: bool,
    image: str = "",
    image_env: dict[str, str] | None = None,
    category: str | None = None,
) -> Step:
    """Make a step for `UserCheck.target`. With no category, it gets the GPUs of --gpus, or one if the host has any."""
    gpus = host_gpus(context) if is_for_gpu else Inventory()
    count = (len(context.options.gpus) or 1) if gpus.usable or gpus.broken else 0
    settings = context.config.category(category) if category else Category(min_gpus=count, max_gpus=count)
    planner = Planner(context.config, settings, context.options, image, image_env=image_env or {})
    needs = replace(planner.needs, mounts=(Mount("reports", REPORTS, writable=True),))
    return Step(name="command", kind="command", image=image, argv=("true",), env=planner.env, needs=needs)


def _runs_code_or_module(argv: Sequence[str]) -> bool:
    """Whether a command runs Python with -c or -m.

    A shell's own -c counts too, unless it is known to run a file, which needs its folder to import from.
    """
    if argv[0].endswith("sh") and len(argv) > 2 and ".py" in argv[2]:
        lines = re.split(r"[;&|\n]", argv[2])
        return any(_runs_code_or_module(("", *line.split())) for line in lines)
    return any(map(_CODE_OR_MODULE.fullmatch, takewhile(lambda word: ".py" not in word, argv[1:])))


def check_of(context: Context, options: BisectOptions) -> UserCheck | None:
    """Read the check that the options give, with its files. Returns None if they give none."""
    check = _read_check(context, options)
    return check and dataclasses.replace(check, in_project=bool(context.options.project))


def _read_check(context: Context, options: BisectOptions) -> UserCheck | None:
    has_files = options.script or options.files.file
    files = UserFiles.read(context.workspace.cwd, options.script, options.files.file) if has_files else None
    if files and files.script:
        name = files.script
        if not name.isprintable():
            raise UsageError(f"The script's name {name!r} is not printable.", "Rename it.")
        is_python = name.endswith(".py")
        path = name if is_python and not name.startswith("-") else f"./{name}"
        if not is_python:
            return UserCheck(name, (path,), files, options.bad_if)
        assert options.script
        needed = needed_by(script := user_path(context.workspace.cwd, options.script))
        refuse_if_idle(script, options.script)
        return UserCheck(name, ("python", path), files, options.bad_if, needed)
    if not options.command:
        return None
    return UserCheck(without_credentials(options.command), tuple(shlex.split(options.command)), files, options.bad_if)
