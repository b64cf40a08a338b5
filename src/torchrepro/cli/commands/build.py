"""The `build` command: build a commit into an image, and name the image in the workflow's outputs."""

from torchrepro.cli.jobs import show_runs
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.config.loader import Config
from torchrepro.images.build import build
from torchrepro.options.testing import BuildOptions
from torchrepro.options.workspace import ExitOptions, JobOptions, OutputOptions
from torchrepro.util.errors import Conclusion
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def run(
    context: Context,
    terminal: Terminal,
    options: BuildOptions,
    jobs: JobOptions,
    output: OutputOptions,
    exits: ExitOptions,
) -> Result:
    built = build(context, options, output.output, _is_needed(context.config, jobs))
    result, record = show_runs(context, terminal, [built], exits), built.record
    is_ready = record.conclusion == Conclusion.SUCCESS and record.image.digest
    image = f"{record.image.repository}@{record.image.digest}" if is_ready else ""
    set_outputs(sha=record.sha, image=image, digest=image.partition("@")[2])
    return result


def _is_needed(config: Config, jobs: JobOptions) -> bool:
    """Whether to build. With --only-if-needed, not if the platform runs none of the categories asked for."""
    asked = set(jobs.categories) - {"all", "build-only"}
    for category in asked:
        config.category(category)
    if not (jobs.only_if_needed and asked):
        return True
    return not asked.isdisjoint(config.platform.default_categories or config.suite.categories)
