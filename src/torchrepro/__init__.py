"""Downstream PyTorch CI that runs the same on a runner and on a developer's GPU box."""

__version__ = "0.2.0"
