"""Run test files, each in its own process, and retry what fails."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
# Last on the path, so that the sources in torch/ never hide the installed package.
sys.path.append(str(ROOT))

from tools.testing.discover_tests import TESTS  # noqa: E402
from tools.testing.test_selections import calculate_shards, read_times  # noqa: E402

PYTEST_RERUNS = int(os.environ.get("PYTORCH_NUM_PYTEST_RERUNS", "2"))
PROCESS_RETRIES = int(os.environ.get("PYTORCH_NUM_PROCESS_RETRIES", "2"))
PIECES_AT_ONCE = 3


def say(message):
    print(message, flush=True)


def warn(message):
    print(message, file=sys.stderr, flush=True)


def parse_arguments():
    keep_going = os.environ.get("CONTINUE_THROUGH_ERROR", "").lower() not in ("", "0", "false", "off")
    names = {"nargs": "+", "choices": TESTS, "type": lambda name: name.partition(".")[0], "metavar": "TESTS"}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-i", "--include", default=TESTS, **names)
    parser.add_argument("-x", "--exclude", default=[], **names)
    parser.add_argument("-k", "--pytest-k-expr", default="")
    parser.add_argument("--keep-going", "--continue-through-error", action="store_true", default=keep_going)
    parser.add_argument("--shard", nargs=2, type=int, default=[1, 1], metavar=("I", "N"))
    parser.add_argument("--onnx", action="store_true", help="run the onnx/ files, and only those")
    parser.add_argument("--dry-run", action="store_true")
    options, unknown = parser.parse_known_args()
    if not 1 <= options.shard[0] <= options.shard[1]:
        parser.error("--shard I N needs 1 <= I <= N")
    options.passed_on = [argument for argument in unknown if argument != "--"]
    return options


def run_with_retries(command, environment, marker, keep_going):
    """Stop at each failure, retry that test alone, then carry on after it in a new process."""
    failures = Counter()
    mode = ["--print-items"]
    while True:
        marker.unlink(missing_ok=True)
        code = subprocess.call([*command, f"--stepcurrent={marker}", *mode], cwd=ROOT / "test", env=environment)
        if code == 0 and mode[0] != "--run-only":
            break
        say(f"Got exit code {code}" + (f" ({signal.Signals(-code).name})" if code < 0 else ""))
        if not marker.exists():
            say("No stepcurrent file found. No test started, so the file probably failed to import")
            break
        current = marker.read_text()
        if code == 0:
            say("Test succeeded in new process, continuing with the rest of the tests")
            mode = ["--run-after", current]
            continue
        failures[current] += 1
        if failures[current] <= PROCESS_RETRIES:
            say("Retrying single test...")
            mode = ["--run-only", current]
            continue
        say(f"FAILED CONSISTENTLY: {current}")
        if not keep_going:
            break
        mode = ["--run-after", current]
    marker.unlink(missing_ok=True)

    consistent = [test for test, count in failures.items() if count > PROCESS_RETRIES]
    if consistent:
        say(f"The following tests failed consistently: {consistent}")
        return 1
    return code


def run_piece(piece, options, **variables):
    reruns = 0 if piece.name.startswith("distributed/") else PYTEST_RERUNS
    command = [sys.executable, "-bb", f"{piece.name}.py", f"--shard-id={piece.number}", f"--num-shards={piece.count}"]
    command += ["--use-pytest", "-x", f"--reruns={reruns}", *options.passed_on]
    if options.pytest_k_expr:
        command += ["-k", options.pytest_k_expr]
    marker = ROOT / ".pytest_cache" / "stepcurrent" / os.urandom(8).hex()
    marker.parent.mkdir(parents=True, exist_ok=True)
    warn(f"Executing {command} ...")
    return run_with_retries(command, os.environ | variables, marker, options.keep_going)


def run_on_each_backend(piece, options):
    """The first backend that fails ends the loop, even with --keep-going."""
    gpus = torch.cuda.device_count()
    world_sizes = {"nccl": gpus, "gloo": gpus} if gpus else {"gloo": 3}
    for backend, world_size in world_sizes.items():
        for init in ("env", "file"):
            warn(f"Running distributed tests for the {backend} backend with {init} init_method")
            with tempfile.TemporaryDirectory() as folder:
                code = run_piece(
                    piece,
                    options,
                    BACKEND=backend,
                    WORLD_SIZE=str(world_size),
                    TEMP_DIR=folder,
                    TEST_REPORT_SOURCE_OVERRIDE=f"dist-{backend}-init-{init}",
                )
            if code:
                return code
    return 0


def run_and_announce(piece, options):
    warn(f"Running {piece} ...")
    run = run_on_each_backend if piece.name == "distributed/test_distributed_spawn" else run_piece
    if code := run(piece, options):
        warn(f"{piece} failed!" + (f" Received signal: {signal.Signals(-code).name}" if code < 0 else ""))
    return code


def main():
    options = parse_arguments()
    names = [name for name in dict.fromkeys(options.include) if name not in options.exclude]
    names = [name for name in names if name.startswith("onnx/") == options.onnx]
    index, count = options.shard
    pieces = calculate_shards(names, read_times(ROOT), count)[index - 1]
    warn(f"Selected tests: {[str(piece) for piece in pieces]}")
    if options.dry_run:
        return 0

    failed = False
    for name, own in groupby(pieces, key=lambda piece: piece.name):
        # Each piece inherits this stdout, so any of them can write into the middle of another's line.
        with ThreadPoolExecutor(1 if name.startswith("distributed/") else PIECES_AT_ONCE) as pool:
            failed |= any(list(pool.map(lambda piece: run_and_announce(piece, options), own)))
        if failed and not options.keep_going:
            break
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
