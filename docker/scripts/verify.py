"""Runs in a new commit image: torch must import, be the commit that was asked for, and have the right accelerator."""

import importlib
import os
import sys


def main(expectations: list[str]) -> int:
    version = importlib.import_module("torch").version
    wrong = 0
    for name, _, wanted in (expectation.partition("=") for expectation in expectations):
        found = getattr(version, name, None)
        if f"{found}.".startswith(tuple(f"{choice}." for choice in wanted.split("|"))):
            print(f"torch.version.{name} is {found}")
        else:
            print(f"Error: torch.version.{name} is {found}, not {wanted}")
            wrong = 1
    return wrong


if __name__ == "__main__":
    code = main(sys.argv[1:])
    sys.stdout.flush()
    # Unloading torch takes a second, and a crash there is for the tests to find.
    os._exit(code)
