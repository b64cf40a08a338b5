"""A toy tensor library with PyTorch's names."""

from torch import autograd, cuda, nn, version
from torch._dtype import bfloat16, float16, float32, float64, int32, int64
from torch._tensor import Tensor, full, ones, tensor, zeros
from torch.serialization import load, save
from torch.version import __version__

__all__ = [
    "Tensor",
    "__version__",
    "autograd",
    "bfloat16",
    "cuda",
    "float16",
    "float32",
    "float64",
    "full",
    "int32",
    "int64",
    "load",
    "nn",
    "ones",
    "save",
    "tensor",
    "version",
    "zeros",
]
