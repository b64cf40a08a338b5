"""Tensors of up to two dimensions."""

import math

from torch import _C, autograd
from torch._dtype import float32, int64


class Tensor:
    def __init__(self, values, shape, dtype=float32, device="cpu", requires_grad=False):
        self.values = list(values)
        self.shape = tuple(shape)
        self.dtype = dtype
        self.device = device
        self.requires_grad = requires_grad
        self.grad = None
        # Pairs of an input and the function that maps this tensor's gradient to that input's.
        self.edges = []

    def __repr__(self):
        return f"tensor({self.tolist()})"

    def _result(self, values, shape, *edges):
        result = Tensor(values, shape, self.dtype, self.device)
        result.edges = [edge for edge in edges if edge[0].requires_grad]
        result.requires_grad = bool(result.edges)
        return result

    def _map(self, operator, *others):
        for other in others:
            if other.shape != self.shape:
                raise RuntimeError(f"shapes differ: {self.shape} and {other.shape}")
        size = self.numel()
        return _C.call(operator, self.values, *(other.values for other in others), size, results=size)

    def numel(self):
        return len(self.values)

    def item(self):
        (value,) = self.values
        return self.dtype.python_type(value)

    def tolist(self):
        if not self.shape:
            return self.item()
        values = [self.dtype.python_type(value) for value in self.values]
        if len(self.shape) == 1:
            return values
        rows, cols = self.shape
        return [values[row * cols : (row + 1) * cols] for row in range(rows)]

    def detach(self):
        return self._result(self.values, self.shape)

    def to(self, device):
        return Tensor(self.values, self.shape, self.dtype, device)

    def backward(self):
        autograd.backward(self, self._result([1.0] * self.numel(), self.shape))

    def __add__(self, other):
        return self._result(self._map("add", other), self.shape, (self, lambda grad: grad), (other, lambda grad: grad))

    def __mul__(self, other):
        edges = (self, lambda grad: grad * other.detach()), (other, lambda grad: grad * self.detach())
        return self._result(self._map("mul", other), self.shape, *edges)

    def __neg__(self):
        return self._result(self._map("neg"), self.shape, (self, lambda grad: -grad))

    def __matmul__(self, other):
        (rows, inner), (other_rows, cols) = self.shape, other.shape
        if inner != other_rows:
            raise RuntimeError(f"cannot multiply {self.shape} by {other.shape}")
        values = _C.call("mm", self.values, other.values, rows, inner, cols, results=rows * cols)
        edges = (self, lambda grad: grad @ other.detach().t()), (other, lambda grad: self.detach().t() @ grad)
        return self._result(values, (rows, cols), *edges)

    def t(self):
        rows, cols = self.shape
        values = [self.values[row * cols + col] for col in range(cols) for row in range(rows)]
        return self._result(values, (cols, rows), (self, Tensor.t))

    def sum(self):
        values = _C.call("sum", self.values, self.numel(), results=1)
        return self._result(values, (), (self, lambda grad: full(self.shape, grad.item(), device=self.device)))

    def relu(self):
        mask = self._result([float(value > 0) for value in self.values], self.shape)
        return self._result(self._map("relu"), self.shape, (self, lambda grad: grad * mask))

    def softmax(self):
        """Normalise over all elements. The result is not differentiable."""
        return self._result(self._map("softmax"), self.shape)


def tensor(data, dtype=None, **options):
    if not isinstance(data, list):
        values, shape = [data], ()
    elif data and isinstance(data[0], list):
        values, shape = [value for row in data for value in row], (len(data), len(data[0]))
    else:
        values, shape = data, (len(data),)
    inferred = int64 if values and all(isinstance(value, int) for value in values) else float32
    return Tensor(values, shape, dtype or inferred, **options)


def full(shape, value, **options):
    return Tensor([value] * math.prod(shape), shape, **options)


def ones(*shape, **options):
    return full(shape, 1.0, **options)


def zeros(*shape, **options):
    return full(shape, 0.0, **options)
