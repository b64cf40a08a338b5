#!/usr/bin/env python3
"""The commands of a fixed tier."""

import sys

import bootstrap

if __name__ == "__main__":
    bootstrap.enter_script()
    from torchrepro.cli import legacy

    sys.exit(legacy.tier_script(sys.argv[1:]))
