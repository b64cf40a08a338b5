"""Generate code from native_functions.yaml. It lands among the sources, and only the stamp is a declared output."""

import re
from pathlib import Path

from tools.setup_helpers.files import is_current, write_if_changed

FUNCTIONS = Path("aten/src/ATen/native/native_functions.yaml")
SHIM = "torch/csrc/generated/c_shim.cpp"
STAMP = Path("build/generated.stamp")


def generate():
    """Return the sources to compile."""
    if not is_current(STAMP, [__file__, FUNCTIONS]):
        print("Generating ATen sources", flush=True)
        names = re.findall(r"- func: (\w+)", FUNCTIONS.read_text())
        shims = [f"SHIM_FUNCTION shim_{name}() {{ return SHIM_VERSION; }}\n" for name in names]
        write_if_changed(SHIM, "".join(["#include <torch/csrc/shim.h>\n", *shims]))
        write_if_changed("torch/testing/_internal/generated/operators.py", f"NAMES = {names}\n")
        STAMP.touch()
    return [SHIM]
