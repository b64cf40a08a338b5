"""Add a project or a suite to the image under test: its sources, requirements, packages and libraries.

The run records and pushes that image, so a replay, `repro` and `shell` need none of the user's files. It is made once
on each host for the same inputs, so an unpinned requirement keeps the version that it had then. `layers.py` makes it.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.engine.gpus import architecture
from torchrepro.images.contents import inspect
from torchrepro.images.given_files import given_files
from torchrepro.images.layers import (
    LAYER_LABEL,
    Recipe,
    hold_packages,
    layer_ref,
    make_layer,
    scripts_digest,
    stored_layer,
)
from torchrepro.images.stored import NamedImage
from torchrepro.images.under_test import ImageUnderTest, identify
from torchrepro.model.run import Run
from torchrepro.model.variables import plain_variables
from torchrepro.options.testing import LayerOptions
from torchrepro.util.cache import file_sha256
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import locked
from torchrepro.util.text import without_logins
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus
from torchrepro.workspace.project import PIN, UNCOMMITTED, Project, edits_not_pushed, project_of, recorded_project


def check_layer(context: Context, options: LayerOptions) -> None:
    """Refuse options that do not fit the suite, before anything is built or fetched."""
    suite, name = context.config.suite, context.config.platform.suite
    given = options.given()
    if context.options.project and not suite.external:
        raise UsageError(f"The suite {name} has PyTorch's own tests, and no project's.", "Leave out --suite.")
    project = project_of(context) if context.options.project and context.options.push else None
    if project and project.repository.is_edits(project.commit):
        raise edits_not_pushed()
    if (given and not suite.has_layer) or (options.libraries and not suite.libraries):
        option, key = ("--libraries", "libraries") if options.libraries else (given[0], "external or libraries")
        raise UsageError(f"{option} does not apply to the suite {name}.", f"Name a --suite with the key {key}.")
    if suite.external and any(word != without_logins(word) for word in suite.external.pip):
        raise UsageError(
            f"external.pip of the suite {name} holds a login, which the image would keep.",
            "Put the index with its login in the platform's pip_index.",
        )
    if suite.libraries and not context.engine.isolated:
        raise UsageError(f"The suite {name} replaces a library, in an image of its own.", "Use podman or Docker.")
    if suite.libraries and not (options.libraries or options.artifact_run or context.options.dry_run):
        raise UsageError(f"The suite {name} tests a library.", "Pass --libraries DIR or --artifact-run RUN.")
    for folder in filter(None, (options.packages, options.libraries)):
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Name the folder that holds the files.")


def _build_env(context: Context) -> dict[str, str]:
    """Return the variables for a project's build. It gets no GPU, so it is told which ones this host has."""
    access = context.config.platform.gpu
    ours = architecture(host_gpus(context).usable) if access and access.vendor != "other" else None
    name = "PYTORCH_ROCM_ARCH" if access and access.vendor == "amd" else "TORCH_CUDA_ARCH_LIST"
    return {**({name: ours} if ours else {}), **context.config.suite.env, **plain_variables(context.options.env)}


def _recipe(context: Context, project: Project | None) -> Recipe:
    suite = context.config.suite
    if not (suite.external and project):
        return Recipe(env=suite.env)
    external = suite.external
    pip = ("pytest", *(["pytest-timeout"] if external.test_timeout else []), *external.pip)
    if not external.install:
        return Recipe(external.requirements, pip, suite.env)
    return Recipe(external.requirements, (*pip, *context.options.pip), _build_env(context), project.repository.shown)


def with_layer(
    context: Context, tested: ImageUnderTest, options: LayerOptions, project: Project | None = None
) -> ImageUnderTest:
    """Return the image under test with the suite's layer, if it has one. `project` replaces the one that is named."""
    if not context.config.suite.has_layer:
        return tested
    project, files = project or project_of(context), given_files(context, options)
    held = {name: file_sha256(path) for name, path in files.items()} | ({PIN: project.pin} if project else {})
    if project and context.options.project and project.repository.is_edits(project.commit):
        held[UNCOMMITTED] = "true"
    recipe = _recipe(context, project)
    key = digest_of(held, recipe, scripts_digest())
    base = NamedImage(context, tested.identity.id).obtain()
    if base.labels.get(LAYER_LABEL) == key:
        return replace(tested, identity=msgspec.structs.replace(tested.identity, layer=held))
    with locked(context.home.cache / "locks" / f"layer-{key}", context.progress.say):
        if (image := stored_layer(context, base, key)) is None:
            with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
                _lay_out(context, Path(folder), files, project)
                hold_packages(context, base, Path(folder))
                image = make_layer(context, base, Path(folder), recipe, key, key)
    identity = identify(image, layer_ref(base, key))
    if tested.identity.torch:
        identity = msgspec.structs.replace(tested.identity, id=image.id)
    identity = msgspec.structs.replace(identity, layer=held)
    return replace(tested, identity=identity, contents=inspect(context, image, image.id))


def with_project_of(context: Context, tested: ImageUnderTest, run: Run) -> ImageUnderTest:
    """Give the image of a replay the run's project if it lacks one, or else the project as --project has it."""
    external, record = context.config.suite.external, run.record
    if context.options.project:
        check_layer(context, LayerOptions())
        return with_layer(context, tested, LayerOptions())
    if not (external and external.install and record.image.layer):
        return tested
    if tested.identity.id == record.image.id:
        return replace(tested, identity=msgspec.structs.replace(tested.identity, layer=record.image.layer))
    pip = context.options.pip or (record.image.torch.pip if record.image.torch and run.is_own else ())
    own = context.using(replace(context.options, pip=pip, env=tuple(one for one in record.extra_env if "=" in one)))
    return with_layer(own, tested, LayerOptions(), recorded_project(context, run))


def _lay_out(context: Context, folder: Path, files: dict[str, Path], project: Project | None) -> None:
    """Put the layer's inputs into `folder`. They are copied, because SELinux would relabel the user's own folders."""
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    if project:
        repository = project.repository
        if not context.options.project:
            context.progress.say(f"Fetching {project.commit[:12]} from {repository.shown}")
        try:
            repository.write(folder / "suite", project.commit, context.is_trusted)
        except (InfraError, UsageError) as error:
            cause = error.cause.replace(repository.url, repository.shown)
            fix = f"Check the network and {repository.named_by}, and that its submodules' commits are pushed."
            raise InfraError(cause, fix) from None
