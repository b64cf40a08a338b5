"""Write the commands that run PyTorch's tests, through test/run_test.py or directly, and the files that they read."""

import json
import math
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from torchrepro.model.plan import CHECKOUT, Mount, Step
from torchrepro.model.testid import TestId, file_of
from torchrepro.util.errors import UsageError

TEST_TIMES = f"{CHECKOUT}/.additional_ci_files/test-times.json"
DISABLED_TESTS = f"{CHECKOUT}/test/.torchrepro-disabled-tests.json"
RUN_TEST = "test/run_test.py"
PLUGIN = "torchrepro_progress.py"
_LOAD_PLUGIN = ("-p", PLUGIN.removesuffix(".py"))
_SINGLE_TEST = "--pytest-single-test="
SCRATCH_FOLDERS = ("barrier", "test_dir")
_PIECE_SECONDS = 600  # run_test.py cuts a file into pieces of this length, and deals them out to `--shard`.


def command(test: str, keyword: str | None = None, part: tuple[int, int] | None = None) -> tuple[str, ...]:
    """Write the call of run_test.py for one test file, or for part (N, OF) of it."""
    # A bare --save-xml keeps the backend in the report's path, and has none of the side effects of CI=1.
    argv = ["python", RUN_TEST, "-i", test, "--save-xml"]
    if keyword:
        argv += [f"-k={keyword}"] if keyword.startswith("-") else ["-k", keyword]
    if part:
        argv += ["--shard", *map(str, part)]
    return (*argv, *_LOAD_PLUGIN)


def plugin_path(test: str) -> str:
    """Return where our pytest plugin goes: beside the test file, where Python finds it with no change of variables."""
    return str(PurePosixPath(CHECKOUT, "test", test).with_name(PLUGIN))


def beside(step: Step, test: str, name: str) -> str:
    """Return a path beside the script that runs this test, where its Python finds modules."""
    script = step.argv[1] if step.external else f"{CHECKOUT}/{file_of(test)}"
    return str(PurePosixPath(script).with_name(name))


def with_plugin(step: Step, test: str, plugin: str, *files: str) -> Step:
    """Add a pytest plugin and its files to a step that runs pytest directly. They must be among the run's inputs."""
    mounts = (Mount("input", beside(step, test, name), file=name) for name in (plugin, *files))
    # Ahead of the plugin that reports progress, which must see the tests as this one leaves them.
    at = len(step.argv) - len(_LOAD_PLUGIN) if step.argv[-2:] == _LOAD_PLUGIN else len(step.argv)
    argv = (*step.argv[:at], "-p", plugin.removesuffix(".py"), *step.argv[at:])
    return replace(step, argv=argv, needs=replace(step.needs, mounts=(*step.needs.mounts, *mounts)))


def without_plugin(step: Step) -> Step:
    """Remove the plugin that reports progress from a step."""
    argv = step.argv[:-2] if step.argv[-2:] == _LOAD_PLUGIN else step.argv
    mounts = tuple(mount for mount in step.needs.mounts if mount.file != PLUGIN)
    return replace(step, argv=argv, needs=replace(step.needs, mounts=mounts))


def is_part(step: Step) -> bool:
    """Tell whether the step runs only a part of its file."""
    return "--shard" in step.argv and not step.external


def parts_needed(seconds: float, timeout: int) -> int:
    """Count the parts that a file needs, so that each should take at most half of the timeout.

    There are never more parts than the pieces into which run_test.py cuts it.
    """
    return max(1, min(math.ceil(2 * seconds / timeout), math.ceil(seconds / _PIECE_SECONDS)))


def times_file(durations: dict[str, int]) -> bytes:
    """Write the test times that run_test.py reads. Without a time it does not cut a file, and one part gets it all."""
    return json.dumps({"default": {"default": durations}}, sort_keys=True).encode()


def disabled_tests_file(content: bytes, source: str) -> bytes:
    """Convert upstream's list of disabled tests to the form that its tests read.

    Upstream publishes [issue, url, platforms] for each test, and its reader wants [url, platforms].
    """
    try:
        listed: Any = json.loads(content)
        pairs = {test: entry[-2:] for test, entry in listed.items()}
        if not all(isinstance(url, str) and isinstance(platforms, list) for url, platforms in pairs.values()):
            raise ValueError
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        raise UsageError(
            f"{source} is not a list of disabled tests.",
            'It should be JSON such as {"test_x (__main__.Class)": ["URL", ["linux"]]}.',
        ) from None
    return json.dumps(pairs, sort_keys=True).encode()


def direct_command(test: str, recorded: tuple[str, ...]) -> tuple[str, ...]:
    """Write the command for one test case. It runs from test/, as under the recorded command, but with no retry."""
    node = test.removeprefix("test/")
    file = file_of(node)
    return (
        "python",
        "-bb",
        f"./{file}" if file.startswith("-") else file,
        "--use-pytest",
        "--save-xml",
        _SINGLE_TEST + node,
        "-vv",
        *(_LOAD_PLUGIN if recorded[-2:] == _LOAD_PLUGIN else ()),
    )


def without_single_test(direct: tuple[str, ...]) -> tuple[str, ...]:
    """Widen a `direct_command` to the whole file."""
    return tuple(word for word in direct if not word.startswith(_SINGLE_TEST))


def plain_commands(tests: Sequence[str]) -> list[tuple[str, ...]]:
    """Write two commands that run these tests of one file in this order: under unittest, and under pytest.

    Both start at the root of a checkout.
    """
    script = ("python", file_of(tests[0]))
    names = (TestId.parse(test).dotted for test in tests)
    return [(*script, *names), (*script, "--use-pytest", _SINGLE_TEST + tests[0], *tests[1:])]


def direct_environment(variant: str, gpus: int, scratch: str) -> dict[str, str]:
    """Return the variables that run_test.py sets for a distributed backend. `scratch` must hold SCRATCH_FOLDERS."""
    if not variant:
        return {}
    backend, _, init = variant.partition("-init-")
    env = {
        "BACKEND": backend,
        "WORLD_SIZE": "1" if backend == "test" else str(gpus or 3),
        "TEMP_DIR": scratch,
        "TEST_REPORT_SOURCE_OVERRIDE": f"dist-{variant}",
    }
    if init == "file":
        env["INIT_METHOD"] = f"file://{scratch}/shared_init_file"
    return env
