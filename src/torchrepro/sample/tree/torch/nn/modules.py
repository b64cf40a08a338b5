"""Layers that hold their parameters."""

import itertools
import math

from torch._tensor import Tensor
from torch.nn import functional

_draws = itertools.count(1)


def _parameter(rows, cols):
    """Values that differ from layer to layer, but not from run to run."""
    return Tensor([math.sin(next(_draws)) for _ in range(rows * cols)], (rows, cols), requires_grad=True)


class Module:
    def __call__(self, inputs):
        return self.forward(inputs)

    def state_dict(self):
        return {name: value.detach() for name, value in vars(self).items() if isinstance(value, Tensor)}

    def load_state_dict(self, state):
        for name, value in state.items():
            getattr(self, name).values = list(value.values)


class Linear(Module):
    def __init__(self, in_features, out_features):
        self.weight = _parameter(out_features, in_features)
        self.bias = _parameter(1, out_features)

    def forward(self, inputs):
        return functional.linear(inputs, self.weight, self.bias)


class ReLU(Module):
    def forward(self, inputs):
        return functional.relu(inputs)
