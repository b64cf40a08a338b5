"""The sample upstream: a small git repository shaped like PyTorch, with planted regressions."""

from torchrepro.sample.repository import Sample, write_sample

__all__ = ["Sample", "write_sample"]
