"""Runs before the tests: prove that a process which uses a library has loaded ours, and no other copy of it."""

import hashlib
import re
import sys
from pathlib import Path


def is_copy_of(name: str, file: str) -> bool:
    """auditwheel puts a hash into the names of the libraries that it bundles."""
    return bool(re.fullmatch(rf"{re.escape(name)}(-[0-9a-f]{{8}})?\.so[.\d]*", file))


def main(probe: str, *expected: str) -> int:
    exec(probe, {})
    mapped = {Path(line[line.index("/") :]) for line in Path("/proc/self/maps").read_text().splitlines() if "/" in line}
    proved = True
    for name, digest in (entry.split("=") for entry in expected):
        copies = sorted(path for path in mapped if is_copy_of(name, path.name))
        ours = [path for path in copies if hashlib.sha256(path.read_bytes()).hexdigest() == digest]
        for path in copies:
            print(f"{name}: {path} is loaded, and {'is' if path in ours else 'is NOT'} the one under test.")
        if not copies:
            print(f"{name} is not loaded. Set libraries.probe to Python code that loads it.")
        proved &= bool(copies) and copies == ours
    return 0 if proved else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
