"""Layers as plain functions."""

from torch._tensor import ones


def linear(inputs, weight, bias):
    return inputs @ weight.t() + ones(inputs.shape[0], 1) @ bias


def relu(inputs):
    return inputs.relu()


def softmax(inputs):
    return inputs.softmax()
