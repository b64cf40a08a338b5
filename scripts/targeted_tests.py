#!/usr/bin/env python3
"""The tests that the heuristic pass ties to a range of commits."""

import sys

import bootstrap

if __name__ == "__main__":
    bootstrap.enter_script()
    from torchrepro.cli import legacy

    sys.exit(legacy.delta_script("targeted_tests", sys.argv[1:]))
