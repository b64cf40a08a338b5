"""Declare the options of building and testing."""

from pathlib import Path

from torchrepro.options import values
from torchrepro.options.declaration import Effect, Group, Option, declare
from torchrepro.options.revision import revision
from torchrepro.util.units import Budget, parse_budget, show_budget


class BuildOptions(Group):
    """How to build."""

    wheel: str | None = declare(
        None, Option("install this wheel of torch, and take the tests from its commit", "FILE-OR-URL", values.location)
    )
    reuse: bool = declare(
        False, Option("reuse an earlier image's binaries if only Python changed; the default with --untrusted")
    )
    no_cache: bool = declare(False, Option("compile from scratch, with no earlier build and no compiler cache"))
    rebuild_toolchain: bool = declare(False, Option("rebuild the toolchain image even if its recipe is unchanged"))


class DeltaOptions(Group):
    """The delta tier."""

    base: str | None = declare(
        None,
        Option(
            "for delta: the commit to compare with (default: the previous nightly's source)",
            "COMMIT",
            revision,
            Effect.PLANS,
        ),
    )
    budget: Budget | None = declare(
        None,
        Option(
            "for delta: test time to add to each category's critical tests, such as 2h or 5%",
            "BUDGET",
            parse_budget,
            Effect.PLANS,
            show_budget,
        ),
    )
    depth: int | None = declare(
        None,
        Option(
            "for delta: levels of C++ callers to follow (default: STRUCTURAL_ANALYSIS_DEPTH, or 3)",
            "N",
            values.depth,
            Effect.PLANS,
        ),
    )
    passes: tuple[str, ...] = declare(
        (),
        Option(
            "for delta: choose tests by paths (heuristic), by reading the code (structural), or both (the default)",
            "NAMES",
            values.separated_by_commas(values.one_of("heuristic", "structural")),
            Effect.PLANS,
        ),
    )
    tree: Path | None = declare(
        None, Option("for delta: a working tree, in place of a commit", "DIR", Path, Effect.NARROWS)
    )
    changed: tuple[str, ...] = declare(
        (), Option("with --tree: the files that changed", "PATH", values.location, Effect.NARROWS, many=True)
    )


class LayerOptions(Group):
    """What a suite adds to the image."""

    packages: Path | None = declare(
        None, Option("for --suite: install the wheels in this folder", "DIR", Path, Effect.PLANS)
    )
    libraries: Path | None = declare(
        None, Option("for --suite: test the libraries in this folder", "DIR", Path, Effect.PLANS)
    )
    artifact_run: str | None = declare(
        None,
        Option(
            "for --suite: get wheels and libraries from this Actions run", "URL-OR-ID", values.location, Effect.PLANS
        ),
    )


class PlanOptions(Group):
    """Which tests."""

    tier: str | None = declare(
        None,
        Option(
            "how much to test: sanity (or smoke), critical (default), full (or all), "
            "delta (critical, plus what the changes affect) or nightly (the platform's choice)",
            "TIER",
            values.one_of("sanity", "critical", "full", "delta", "nightly", "smoke", "all"),
            Effect.PLANS,
        ),
    )
    keyword: str | None = declare(
        None,
        Option("run only tests that match this pytest expression", "EXPR", values.keyword, Effect.NARROWS, short="-k"),
    )
    include: tuple[str, ...] = declare(
        (),
        Option(
            "run these test files, in place of a tier", "FILE", values.test_file, Effect.NARROWS, short="-i", many=True
        ),
    )
    disabled_tests: str | None = declare(
        None,
        Option(
            "skip the tests on this list, and keep a copy in the record", "FILE-OR-URL", values.location, Effect.PLANS
        ),
    )
    durations: Path | None = declare(
        None, Option("each test file's seconds, as JSON (default: from earlier runs)", "FILE", Path, Effect.PLANS)
    )
    delta: DeltaOptions = DeltaOptions()
    layer: LayerOptions = LayerOptions()


class RunOptions(Group):
    """How to run them."""

    build: bool = declare(
        False,
        Option(
            "build the commit first, and compile the edits of --src; with bisect, find what broke the build",
            effect=Effect.STOPS_REPLAY | Effect.NEEDS_NEW_PLAN,
        ),
    )
    replay: str | None = declare(None, Option("run exactly what this run ran", "RUN", values.location, Effect.REPEATED))
    resume: str | None = declare(
        None,
        Option(
            "finish an interrupted run (default: the last run)",
            "RUN",
            values.location,
            implied="last",
        ),
    )
    plan: str | None = declare(
        None, Option("run the plan that `select` stored under this id", "ID", values.name, Effect.REPEATED)
    )
    shard: tuple[int, int] | None = declare(
        None,
        Option(
            "run one of N parts, balanced by duration",
            "I/N",
            values.shard,
            Effect.REPEATED | Effect.STOPS_REPLAY,
            values.show_shard,
        ),
    )
    jobs: int | None = declare(
        None, Option("run this many test files at once, each on GPUs of its own", "N", values.count, Effect.REPEATED)
    )
