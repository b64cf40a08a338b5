"""Layers."""

from torch.nn import functional
from torch.nn.modules import Linear, Module, ReLU

__all__ = ["Linear", "Module", "ReLU", "functional"]
