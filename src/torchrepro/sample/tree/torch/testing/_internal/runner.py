"""Run a file's tests, with the output and exit codes that pytest has under PyTorch's plugins."""

import faulthandler
import os
import sys
import unittest
from collections import Counter, namedtuple
from datetime import datetime
from pathlib import Path

from torch.testing._internal import junit
from torch.testing._internal.attempts import Fixtures, attempt
from torch.testing._internal.options import matches

USAGE_ERROR = 4


class Item(namedtuple("Item", ["file", "cls", "name"])):
    def __str__(self):
        return f"{self.file}::{self.cls.__name__}::{self.name}"

    @property
    def node_id(self):
        return f"test/{self}"


def main_file():
    """The running file's path under test/."""
    path = Path(sys.argv[0]).absolute()
    root = next((folder for folder in path.parents if folder.name == "test"), path.parent)
    return path.relative_to(root).as_posix()


def _collect(module):
    members = vars(module).values()
    classes = dict.fromkeys(cls for cls in members if isinstance(cls, type) and issubclass(cls, unittest.TestCase))
    file = main_file()
    return [Item(file, cls, name) for cls in classes for name in unittest.defaultTestLoader.getTestCaseNames(cls)]


def _shard_of(item, count):
    import hashlib  # Slow to import, and few files are split.

    return int.from_bytes(hashlib.sha256(item.node_id.encode()).digest(), "little") % count + 1


def _select(items, options):
    if options.pytest_single_test:
        file, *names = options.pytest_single_test.split("::")
        same_file = Path(file).resolve() == Path(sys.argv[0]).resolve()
        items = [item for item in items if same_file and [item.cls.__name__, item.name][: len(names)] == names]
        if not items:
            raise ValueError(f"not found: {options.pytest_single_test}")
    try:
        items = [item for item in items if matches(options.keywords, (item.file, item.cls.__name__, item.name))]
    except ValueError as error:
        raise ValueError(f"Wrong expression passed to '-k': {options.keywords}: {error}") from None
    if options.num_shards > 1:
        items = [item for item in items if _shard_of(item, options.num_shards) == options.shard_id]

    ids = [item.node_id for item in items]
    if options.run_only:
        done = ids.index(options.run_only)
        print(f"stepcurrent: skipping {done} already run items. Running only {options.run_only}")
        return [items[done]]
    if options.run_after:
        done = ids.index(options.run_after) + 1
        print(f"stepcurrent: skipping {done} already run items.")
        return items[done:]
    return items


def _run_item(item, reruns, fixtures, percent):
    attempts = []
    while not attempts or attempts[-1].verdict == "RERUN":
        print(item, end=" ", flush=True)
        outcome = attempt(item.cls, item.name, fixtures)
        if outcome.verdict == "FAILED" and len(attempts) < reruns:
            outcome = outcome._replace(verdict="RERUN")
        attempts.append(outcome)
        reason = f" ({outcome.message})" if outcome.verdict == "SKIPPED" else ""
        print(f"{outcome.verdict} [{outcome.seconds:.4f}s]{reason}   [{percent:3d}%]")
    return attempts


def _run_items(items, options):
    listing = ": " + ", ".join(item.node_id for item in items) if options.print_items else ""
    print(f"Running {len(items)} items in this shard{listing}\n")
    results, fixtures = {}, Fixtures()
    for number, item in enumerate(items, 1):
        if options.stepcurrent:
            Path(options.stepcurrent).write_text(item.node_id)
        results[item] = _run_item(item, options.reruns, fixtures, 100 * number // len(items))
        if options.exit_first and results[item][-1].verdict == "FAILED":
            break
    fixtures.close()
    return results


def _summarize(results, started):
    failures = {item: attempts[-1] for item, attempts in results.items() if attempts[-1].verdict == "FAILED"}
    if failures:
        print("\n" + " FAILURES ".center(80, "="))
        for item, failure in failures.items():
            print(f" {item.cls.__name__}.{item.name} ".center(80, "_"), failure.details, sep="\n")
        print(" short test summary info ".center(80, "="))
        for item, failure in failures.items():
            print(f"FAILED [{failure.seconds:.4f}s] {item} - {failure.message.splitlines()[0]}")
    counts = Counter(outcome.verdict.lower() for attempts in results.values() for outcome in attempts)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())) or "no tests ran"
    print(f" {totals} in {(datetime.now() - started).total_seconds():.2f}s ".center(80, "="))
    return 1 if failures else 0


def run(module, options):
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    started = datetime.now()
    if options.save_xml:
        dotted = main_file().removesuffix(".py").replace("/", ".")
        report = Path(options.save_xml, dotted, f"{dotted}-{os.urandom(8).hex()}.xml")
        report.parent.mkdir(parents=True, exist_ok=True)
        print(f"Test results will be stored in {report}")
        report = report.absolute()  # A test may change directory.
    print(" test session starts ".center(80, "="))
    try:
        items = _select(_collect(module), options)
    except ValueError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        results, code = {}, USAGE_ERROR
    else:
        results = _run_items(items, options)
        code = _summarize(results, started)
    if options.save_xml:
        junit.write(report, results, started)
    return code
