"""The bridge to the native kernels."""

import ctypes
import re
from pathlib import Path

_LIB = Path(__file__).parent / "lib"
_library = ctypes.CDLL(str(_LIB / "libtorch.so"))
_kernels = dict(re.findall(r"- func: (\w+).*?CPU: (\w+)", (_LIB / "native_functions.yaml").read_text(), re.DOTALL))


def _to_native(argument):
    if isinstance(argument, int):
        return ctypes.c_longlong(argument)
    return (ctypes.c_double * len(argument))(*argument)


def call(operator, *arguments, results):
    """Run an operator's kernel on lists and sizes, and return its `results` numbers."""
    out = (ctypes.c_double * results)()
    getattr(_library, _kernels[operator])(*map(_to_native, arguments), out)
    return list(out)
