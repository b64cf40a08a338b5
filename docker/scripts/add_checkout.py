"""Runs in the container that becomes an image for PyTorch's tests: copy the sources in, without their history."""

import shutil
import sys

if __name__ == "__main__":
    source, checkout = sys.argv[1:]
    shutil.copytree(source, checkout, symlinks=True, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
