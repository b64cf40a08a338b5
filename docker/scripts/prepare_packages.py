"""Runs on newly installed packages, while they can be written to: compile them, and see that torch imports."""

import compileall
import importlib
import os
import sys
import warnings

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Later steps cannot write bytecode, and compiling what `import torch` needs would cost each of them seconds.
    compileall.compile_dir(sys.argv[1], quiet=2, workers=0)
    importlib.import_module("torch")
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes a second.
