"""Measure torchrepro against its targets. Exits 1 on a miss."""

import argparse
import importlib
import pkgutil
import sys
from contextlib import closing

from rich import box
from rich.console import Console
from rich.table import Table

import benchmarks
from benchmarks._harness import Bench, BrokenBenchmark


def main() -> int:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.name.startswith("_")]
    modules = {name: importlib.import_module(f"benchmarks.{name}") for name in names}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, help="runs behind each median (default: each benchmark's own)")
    for name, module in modules.items():
        if hasattr(module, "add_options"):
            module.add_options(parser.add_argument_group(name))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in modules]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(names)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")

    table = Table("Measurement", "Figure", "At most", "", "From", box=box.SIMPLE_HEAD)
    failed = False
    with closing(Bench(options)) as bench:
        for name in options.names or names:
            print(f"Measuring {name} ...", file=sys.stderr)
            try:
                for found in modules[name].measure(bench):
                    failed |= not found.met
                    verdict = "ok" if found.met else "MISS"
                    target = ("", "") if found.limit is None else (f"{found.limit:g} {found.unit}", verdict)
                    table.add_row(found.name, f"{found.value:.2f} {found.unit}", *target, found.basis)
            except BrokenBenchmark as error:
                failed = True
                print(error, file=sys.stderr)
                table.add_row(name, "", "", "BROKEN", "see above")
    Console(width=None if sys.stdout.isatty() else 160, markup=False).print(table)
    return int(failed)


sys.exit(main())
