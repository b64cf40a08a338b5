"""GPUs are counted, never used: tensors on "cuda" run the same kernels."""

import os
from pathlib import Path


def device_count():
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    chosen = set()
    for entry in map(str.strip, visible.split(",")):
        # CUDA ignores everything from the first entry that names no device.
        if not (entry.startswith("GPU-") or (entry.isdigit() and int(entry) < present)):
            break
        chosen.add(entry)
    return min(len(chosen), present)


def is_available():
    return device_count() > 0
