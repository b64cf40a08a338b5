#!/usr/bin/env python3
"""The tests that either pass ties to a range of commits."""

import sys

import bootstrap

if __name__ == "__main__":
    bootstrap.enter_script()
    from torchrepro.cli import legacy

    sys.exit(legacy.delta_script("merge_test_results", sys.argv[1:]))
