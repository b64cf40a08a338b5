"""How to call PyTorch's test/run_test.py, and the inputs that it reads."""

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
    # A bare --save-xml keeps the backend in the report's path, and has none of the side effects of CI=1.
    argv = ["python", RUN_TEST, "-i", test, "--save-xml"]
    if keyword:
        argv += [f"-k={keyword}"] if keyword.startswith("-") else ["-k", keyword]
    if part:
        argv += ["--shard", *map(str, part)]
    return (*argv, *_LOAD_PLUGIN)


def plugin_path(test: str) -> str:
    """Beside the test file, where Python finds it with no change to the tests' environment."""
    return str(PurePosixPath(CHECKOUT, "test", test).with_name(PLUGIN))


def beside(step: Step, test: str, name: str) -> str:
    """A path beside the script that runs this test, where its Python finds modules."""
    script = step.argv[1] if step.external else f"{CHECKOUT}/{file_of(test)}"
    return str(PurePosixPath(script).with_name(name))


def with_plugin(step: Step, test: str, plugin: str, *files: str) -> Step:
    """A step that runs pytest directly, with one more plugin and its files, all of them pinned inputs."""
    mounts = (Mount("input", beside(step, test, name), file=name) for name in (plugin, *files))
    # Ahead of the plugin that reports progress, which must see the tests as this one leaves them.
    at = len(step.argv) - 2 * (step.argv[-2:] == _LOAD_PLUGIN)
    argv = (*step.argv[:at], "-p", plugin.removesuffix(".py"), *step.argv[at:])
    return replace(step, argv=argv, needs=replace(step.needs, mounts=(*step.needs.mounts, *mounts)))


def without_plugin(step: Step) -> Step:
    argv = step.argv[:-2] if step.argv[-2:] == _LOAD_PLUGIN else step.argv
    mounts = tuple(mount for mount in step.needs.mounts if mount.file != PLUGIN)
    return replace(step, argv=argv, needs=replace(step.needs, mounts=mounts))


def is_part(step: Step) -> bool:
    """It runs only some of its file."""
    return "--shard" in step.argv and not step.external


def parts_needed(seconds: float, timeout: int) -> int:
    """Enough that each is expected to take at most half of the timeout, but no more than there are pieces."""
    return max(1, min(math.ceil(2 * seconds / timeout), math.ceil(seconds / _PIECE_SECONDS)))


def times_file(durations: dict[str, int]) -> bytes:
    """Without a known time run_test.py does not cut a file, and one part would get all of it."""
    return json.dumps({"default": {"default": durations}}, sort_keys=True).encode()


def disabled_tests_file(content: bytes, source: str) -> bytes:
    """Upstream publishes [issue, url, platforms] for each test; its own reader wants [url, platforms]."""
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
    """One case, run from test/ as the recorded command runs it, but with no retry."""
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
    return tuple(word for word in direct if not word.startswith(_SINGLE_TEST))


def plain_commands(tests: Sequence[str]) -> list[tuple[str, ...]]:
    """These tests of one file, in this order, from the root of a checkout: under unittest, and under pytest."""
    script = ("python", file_of(tests[0]))
    names = (TestId.parse(test).dotted for test in tests)
    return [(*script, *names), (*script, "--use-pytest", _SINGLE_TEST + tests[0], *tests[1:])]


def direct_environment(variant: str, gpus: int, scratch: str) -> dict[str, str]:
    """What run_test.py sets for a backend. `scratch` must hold SCRATCH_FOLDERS."""
    if not variant:
        return {}
    backend, _, init = variant.partition("-init-")
    env = {
        "BACKEND": backend,
        "WORLD_SIZE": "1" if backend == "test" else str(gpus or 3),
        "TEMP_DIR": scratch,
        "TEST_REPORT_SOURCE_OVERRIDE": f"dist-{variant}",
    }
    return env | ({"INIT_METHOD": f"file://{scratch}/shared_init_file"} if init == "file" else {})
