"""The options that most commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torchrepro.model.variables import as_shown, parse_variable
from torchrepro.options import values
from torchrepro.options.declaration import Effect, Group, Option, declare
from torchrepro.options.revision import revision
from torchrepro.util.units import parse_duration


class WorkspaceOptions(Group):
    """What is tested, and where."""

    platform: str | None = declare(
        None,
        Option(
            "a file in config/platforms (default: cuda)", "NAME", values.name, Effect.REPEATED, from_environment=True
        ),
    )
    suite: str | None = declare(
        None, Option("a file in config/suites (default: the platform's own)", "NAME", values.name, Effect.REPEATED)
    )
    sha: str | None = declare(
        None,
        Option(
            "commit, tag, branch, version, night or pull request (default: the latest nightly's source)",
            "COMMIT",
            revision,
            Effect.REPEATED,
        ),
    )
    fresh: bool = declare(
        False, Option("use no stored record or verdict: start from today's config", effect=Effect.PLANS)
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
            "use this image as it is, and look nothing up in the registry; @DIGEST is one of --registry",
            "REF",
            values.image,
            Effect.REPEATED | Effect.STOPS_REPLAY,
        ),
    )
    engine: str | None = declare(
        None,
        Option(
            "what runs the steps (default: the platform's)",
            "podman|host",
            values.one_of("podman", "host"),
            Effect.REPEATED,
        ),
    )
    config_dir: Path | None = declare(
        None,
        Option(
            "a folder whose files come before those of config/", "DIR", Path, Effect.REPEATED, from_environment=True
        ),
    )
    src: Path | None = declare(
        None, Option("lay this checkout's Python and tests over the image", "DIR", Path, Effect.REPEATED)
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
            "for a pull request: no secrets, no tags, and only a copy of the nightly's caches", effect=Effect.REPEATED
        ),
    )
    gpus: tuple[str, ...] = declare(
        (), Option("use only these of the host's GPUs", "0,1", values.separated_by_commas(values.gpu), Effect.REPEATED)
    )
    env: tuple[str, ...] = declare(
        (),
        Option(
            "set this variable for the tests or the check",
            "NAME=VALUE",
            parse_variable,
            Effect.REPEATED,
            as_shown,
            repeats=True,
        ),
    )
    timeout: int | None = declare(
        None, Option("for each test command, such as 900 or 15m", "SECONDS", parse_duration, Effect.PLANS)
    )
    memory: int | None = declare(None, Option("for each container, such as 64g", "SIZE", values.memory, Effect.PLANS))
    push: bool = declare(False, Option("push images and records to the registry", effect=Effect.STOPS_REPLAY))
    dry_run: bool = declare(False, Option("print what would be done, and do nothing", effect=Effect.STOPS_REPLAY))
    # The other host's torchrepro has them too, so that the commands which it advises can be pasted here.
    on: str | None = declare(
        None, Option("run the command on this host, as ssh knows it", "HOST", values.host, Effect.REPEATED)
    )
    send_secret: tuple[str, ...] = declare(
        (),
        Option(
            "with --on: send this variable, or the login in this option or config key",
            "NAME",
            values.name,
            Effect.REPEATED,
            repeats=True,
        ),
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """With --src, --build compiles the edits too."""
        compiles = values.get("build") and values.get("src")
        return super().of({"native_edits": "compile", **values} if compiles else values)


class JobOptions(Group):
    """Which jobs."""

    category: str | None = declare(None, Option("cpu, inductor, sgpu or mgpu", "NAME", values.name))
    categories: tuple[str, ...] = declare(
        (), Option("names with commas, all, or build-only", "NAMES", values.separated_by_commas(values.name))
    )
    cells: tuple[str, ...] = declare(
        (),
        Option(
            "only cells with one of these in their name, such as sm89,py312",
            "NAMES",
            values.separated_by_commas(values.cell),
        ),
    )
    shards: int | None = declare(
        None, Option("how many parts to plan for (default: the category's)", "N", values.shard_count)
    )
    only_if_needed: bool = declare(False, Option("skip the build if the platform runs none of --categories"))


class OutputOptions(Group):
    """What is printed and written."""

    json: bool = declare(False, Option("print one JSON document on stdout, and all else on stderr"))
    quiet: bool = declare(False, Option("keep the commands' output in the logs, off the screen", short="-q"))
    output: Path | None = declare(
        None,
        Option(
            "where to write a build's wheels, history's site, or a report (default: report/ in the run's folder)",
            "DIR",
            Path,
        ),
    )


class ExitOptions(Group):
    """The exit code."""

    allow_failures: bool = declare(
        False, Option("exit 0, not 1, when PyTorch is at fault; the record still says failure")
    )
    allow_known: bool = declare(
        False, Option("exit 0, not 1, when every failure is in known_failures.yml; the record still says failure")
    )
    allow_skip: bool = declare(
        False, Option("exit 0, not 4, when there are too few GPUs; the record still says skipped")
    )
    fail_on_error: bool = declare(
        False,
        Option("exit 3 if a job or a shard is missing or broke down, or a notification was not sent (the default)"),
    )
    no_fail_on_error: bool = declare(False, Option("exit 0, not 3, in those cases; the report still says error"))
