"""Runs in the toolchain image: print the tags of the wheels that its pip installs, best first."""

import importlib
import json

if __name__ == "__main__":
    tags = importlib.import_module("pip._vendor.packaging.tags").sys_tags()
    print("\n" + json.dumps([str(tag) for tag in tags]))
