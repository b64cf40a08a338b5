"""Runs in any image: print what is installed, and what its toolchain's build resolved."""

import json

import installed

if __name__ == "__main__":
    print("\n" + json.dumps(installed.packages()))
