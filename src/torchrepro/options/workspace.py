"""Declare the options that most commands share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torchrepro.model.fields import PROJECT_SUITE
from torchrepro.model.variables import as_shown, parse_variable
from torchrepro.options import values
from torchrepro.options.declaration import Effect, Group, Option, declare
from torchrepro.options.project import name_of
from torchrepro.options.revision import revision
from torchrepro.util.units import parse_duration


class WorkspaceOptions(Group):
    """What is tested, and where."""

    platform: str | None = declare(
        None,
        Option(
            "cuda (the default), rocm, cpu, one of them with -wheel, or another file in config/platforms",
            "NAME",
            values.name,
            Effect.REPEATED,
            from_environment=True,
        ),
    )
    suite: str | None = declare(
        None,
        Option(
            "the test suite, a file in config/suites (default: the platform's)", "NAME", values.name, Effect.REPEATED
        ),
    )
    sha: str | None = declare(
        None,
        Option(
            "a commit, tag, branch, version, nightly's date or pull request (default: the latest nightly)",
            "COMMIT",
            revision,
            Effect.REPEATED,
        ),
    )
    torch: str | None = declare(
        None,
        Option(
            "a PyTorch that exists: a release, a nightly, a wheel file, an image, or a venv or conda environment",
            "TORCH",
            values.location,
            Effect.REPEATED | Effect.STOPS_REPLAY,
        ),
    )
    python: str | None = declare(
        None,
        Option("the Python for wheels (default: one that they support)", "X.Y", values.python, Effect.REPEATED),
    )
    pip: tuple[str, ...] = declare(
        (),
        Option(
            "install this package too, in the version that goes with each torch",
            "REQUIREMENT",
            values.requirement,
            Effect.REPEATED,
            repeats=True,
        ),
    )
    project: str | None = declare(
        None,
        Option(
            "a project of your own, to install against each torch and test; #REV after it names a commit",
            "DIR-OR-URL",
            values.location,
            Effect.REPEATED | Effect.STOPS_REPLAY,
        ),
    )
    patch: tuple[str, ...] = declare(
        (),
        Option(
            "carry this patch on every PyTorch commit that is built or tried",
            "FILE-OR-COMMIT",
            values.location,
            Effect.PLANS,
            repeats=True,
        ),
    )
    fresh: bool = declare(
        False, Option("replay and reuse nothing that earlier runs found, and use today's config", effect=Effect.PLANS)
    )
    upstream: str | None = declare(
        None, Option("PyTorch's git repository", "URL-OR-PATH", values.location, Effect.REPEATED, from_environment=True)
    )
    registry: str | None = declare(
        None,
        Option(
            "where images and records are kept; none turns it off",
            "REPOSITORY",
            values.registry,
            Effect.REPEATED,
            from_environment=True,
        ),
    )
    image: str | None = declare(
        None,
        Option(
            "use this image, with no lookup in the registry; @DIGEST names one in --registry",
            "REF",
            values.image,
            Effect.REPEATED | Effect.STOPS_REPLAY,
        ),
    )
    engine: str | None = declare(
        None,
        Option(
            "what runs the containers, or host for none (default: the platform's, or the first that works)",
            "podman|docker|apptainer|host",
            values.one_of("podman", "docker", "apptainer", "host"),
            Effect.REPEATED,
        ),
    )
    config_dir: Path | None = declare(
        None,
        Option(
            "your own config files, which override those in config/",
            "DIR",
            Path,
            Effect.REPEATED,
            from_environment=True,
        ),
    )
    src: Path | None = declare(
        None,
        Option(
            "test the Python and test edits in this checkout, on the image's binaries", "DIR", Path, Effect.REPEATED
        ),
    )
    native_edits: str | None = declare(
        None,
        Option(
            "what --src does with edits that need a compile (default: refuse them; with --build, compile)",
            "compile|skip",
            values.one_of("compile", "skip"),
            Effect.REPEATED,
        ),
    )
    untrusted: bool = declare(
        False,
        Option(
            "for a pull request: give it no secrets, and keep it from changing images or caches", effect=Effect.REPEATED
        ),
    )
    gpus: tuple[str, ...] = declare(
        (), Option("use only these of the host's GPUs", "0,1", values.separated_by_commas(values.gpu), Effect.REPEATED)
    )
    env: tuple[str, ...] = declare(
        (),
        Option(
            "set this variable for the tests, or for your script",
            "NAME=VALUE",
            parse_variable,
            Effect.REPEATED,
            as_shown,
            repeats=True,
        ),
    )
    timeout: int | None = declare(
        None, Option("time limit for each test command, such as 900 or 15m", "SECONDS", parse_duration, Effect.PLANS)
    )
    memory: int | None = declare(
        None, Option("memory limit for each container, such as 64g", "SIZE", values.memory, Effect.PLANS)
    )
    parallel: int | None = declare(
        None,
        Option(
            "run up to this many of a search's tests at once (default: one for each idle core and free GPU)",
            "N",
            values.count,
            from_environment=True,
        ),
    )
    push: bool = declare(False, Option("push images and records to the registry", effect=Effect.STOPS_REPLAY))
    dry_run: bool = declare(False, Option("print what would be done, and do nothing", effect=Effect.STOPS_REPLAY))
    # The other host gets these two as well, so that the commands which it advises can be pasted here.
    on: str | None = declare(
        None, Option("run the command on that host, over ssh", "HOST", values.host, Effect.REPEATED)
    )
    send_secret: tuple[str, ...] = declare(
        (),
        Option(
            "with --on: let that host have the secret in this variable, option or config key",
            "NAME",
            values.name,
            Effect.REPEATED,
            repeats=True,
        ),
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Make the group from a command line's values. A project is a suite, and --build compiles --src's edits too."""
        if values.get("project") and not values.get("suite"):
            values = {**values, "suite": PROJECT_SUITE + name_of(values["project"])}
        compiles = values.get("build") and values.get("src")
        return super().of({"native_edits": "compile", **values} if compiles else values)

    def words(self, *names: str) -> list[str]:
        """Leave out the suite where --project is there to imply it. `run` takes only the latter."""
        is_implied = self.project and not names and self.suite == PROJECT_SUITE + name_of(self.project)
        return Group.words(replace(self, suite=None) if is_implied else self, *names)


class JobOptions(Group):
    """Which jobs."""

    category: str | None = declare(
        None, Option("the tests to work on: cpu, inductor, sgpu (one GPU) or mgpu (several)", "NAME", values.name)
    )
    categories: tuple[str, ...] = declare(
        (),
        Option(
            "categories with commas between them, all, or build-only", "NAMES", values.separated_by_commas(values.name)
        ),
    )
    cells: tuple[str, ...] = declare(
        (),
        Option(
            "only matrix cells with one of these in their name, such as sm89,py312",
            "NAMES",
            values.separated_by_commas(values.cell),
        ),
    )
    shards: int | None = declare(
        None,
        Option(
            "how many shards to plan for, or with --slurm to run (default: the category's; for test, 1)",
            "N",
            values.shard_count,
        ),
    )
    only_if_needed: bool = declare(False, Option("skip the build if the platform runs none of --categories"))


class SlurmOptions(Group):
    """Slurm."""

    slurm: bool = declare(False, Option("run as Slurm jobs, and follow them"))
    sbatch: tuple[str, ...] = declare(
        (), Option("with --slurm: an option for sbatch, as in --sbatch=--partition=gpu", "OPTION", str, repeats=True)
    )


class OutputOptions(Group):
    """What is printed and written."""

    json: bool = declare(False, Option("print one JSON document on stdout, and all else on stderr"))
    quiet: bool = declare(False, Option("hide the output of builds and tests; the logs keep it", short="-q"))
    output: Path | None = declare(
        None,
        Option(
            "the folder for what the command writes: wheels, a site, or a report (which defaults to the run's folder)",
            "DIR",
            Path,
        ),
    )


class ExitOptions(Group):
    """The exit code."""

    allow_failures: bool = declare(
        False, Option("exit 0, not 1, when the build or a test fails; the record still says failure")
    )
    allow_known: bool = declare(
        False, Option("exit 0, not 1, when every failure is in known_failures.yml; the record still says failure")
    )
    allow_skip: bool = declare(
        False, Option("exit 0, not 4, when there are too few GPUs; the record still says skipped")
    )
    fail_on_error: bool = declare(
        False,
        Option(
            "exit 3 if a job or a shard is missing or ended in an error, or a notification was not sent (the default)"
        ),
    )
    no_fail_on_error: bool = declare(False, Option("exit 0, not 3, in those cases; the report still says error"))
