"""Run a file's tests, with the output and exit codes that pytest has under PyTorch's plugins."""

import faulthandler
import importlib
import os
import sys
import unittest
from collections import Counter, namedtuple
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

from torch.testing._internal import junit
from torch.testing._internal.attempts import Exit, Fixtures, attempt
from torch.testing._internal.options import matches

USAGE_ERROR = 4


class Item(namedtuple("Item", ["file", "classes", "cls", "name"])):
    def __str__(self):
        return "::".join([self.file, *self.classes, self.name])

    @property
    def nodeid(self):
        return f"test/{self}"


class Plugins:
    """The modules that -p names, which get a few of pytest's hooks."""

    def __init__(self, names):
        self._modules = [importlib.import_module(name) for name in names if not name.startswith("no:")]

    def call(self, hook, **offered):
        for module in self._modules:
            if function := getattr(module, f"pytest_{hook}", None):
                code = function.__code__
                function(*(offered[name] for name in code.co_varnames[: code.co_argcount]))


def main_file():
    """The running file's path under test/."""
    path = Path(sys.argv[0]).absolute()
    root = next((folder for folder in path.parents if folder.name == "test"), path.parent)
    return path.relative_to(root).as_posix()


def _collect(scope, file, outer=()):
    for cls in dict.fromkeys(member for member in vars(scope).values() if isinstance(member, type)):
        classes = (*outer, cls.__name__)
        if issubclass(cls, unittest.TestCase):
            yield from (Item(file, classes, cls, name) for name in unittest.defaultTestLoader.getTestCaseNames(cls))
        elif cls.__name__.startswith("Test"):
            yield from _collect(cls, file, classes)


def _shard_of(item, count):
    import hashlib  # Slow to import, and few files are split.

    return int.from_bytes(hashlib.sha256(item.nodeid.encode()).digest(), "little") % count + 1


def _select(items, options):
    if options.pytest_single_test:
        file, *names = options.pytest_single_test.split("::")
        same_file = Path(file).resolve() == Path(sys.argv[0]).resolve()
        items = [item for item in items if same_file and [*item.classes, item.name][: len(names)] == names]
        if not items:
            raise ValueError(f"not found: {options.pytest_single_test}")
    try:
        items = [item for item in items if matches(options.keywords, (item.file, *item.classes, item.name))]
    except ValueError as error:
        raise ValueError(f"Wrong expression passed to '-k': {options.keywords}: {error}") from None
    if options.num_shards > 1:
        items = [item for item in items if _shard_of(item, options.num_shards) == options.shard_id]

    ids = [item.nodeid for item in items]
    if options.run_single:
        done = ids.index(options.run_single)
        print(f"stepcurrent: skipping {done} already run items. Running only {options.run_single}")
        return [items[done]]
    if options.stepcurrent_skip:
        done = ids.index(options.stepcurrent_skip) + 1
        print(f"stepcurrent: skipping {done} already run items.")
        return items[done:]
    return items


def _run_item(item, reruns, fixtures, percent, plugins):
    failures = 0
    while True:
        plugins.call("runtest_logstart", nodeid=item.nodeid)
        print(item, end=" ", flush=True)
        outcome = attempt(item.cls, item.name, fixtures)
        if outcome.verdict == "FAILED" and failures < reruns:
            outcome = outcome._replace(verdict="RERUN")
        reason = f" ({outcome.message})" if outcome.verdict == "SKIPPED" else ""
        print(f"{outcome.verdict} [{outcome.seconds:.4f}s]{reason}   [{percent:3d}%]")
        plugins.call("runtest_logfinish", nodeid=item.nodeid)
        yield outcome
        if outcome.verdict != "RERUN":
            return
        failures += 1


def _run_items(items, options, plugins, results):
    listing = ": " + ", ".join(item.nodeid for item in items) if options.print_items else ""
    print(f"Running {len(items)} items in this shard{listing}\n")
    fixtures = Fixtures()
    for number, item in enumerate(items, 1):
        if options.stepcurrent:
            Path(options.stepcurrent).write_text(item.nodeid)
        for outcome in _run_item(item, options.reruns, fixtures, 100 * number // len(items), plugins):
            results.setdefault(item, []).append(outcome)
        if options.exit_first and results[item][-1].verdict == "FAILED":
            break
    fixtures.close()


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
    started, report = datetime.now(), None
    if options.save_xml:
        dotted = main_file().removesuffix(".py").replace("/", ".")
        report = Path(options.save_xml, dotted, f"{dotted}-{os.urandom(8).hex()}.xml")
        report.parent.mkdir(parents=True, exist_ok=True)
        print(f"Test results will be stored in {report}")
        report = report.absolute()  # A test may change directory.
    print(" test session starts ".center(80, "="))
    plugins, results = Plugins(options.plugins), {}
    config = SimpleNamespace(option=SimpleNamespace(**vars(options), xmlpath_reruns=report))
    plugins.call("sessionstart", session=SimpleNamespace(config=config))
    try:
        items = _select(list(_collect(module, main_file())), options)
    except ValueError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        code = USAGE_ERROR
    else:
        plugins.call("collection_finish", session=SimpleNamespace(config=config, items=items))
        try:
            _run_items(items, options, plugins, results)
            code = _summarize(results, started)
        except Exit as stop:
            code = stop.returncode
    if options.save_xml:
        junit.write(report, results, started)
    return code
