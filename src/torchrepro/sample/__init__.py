"""The sample upstream: a small git repository shaped like PyTorch, with planted regressions."""

from torchrepro.sample.repository import Sample, write_sample

BASE_IMAGE = "docker.io/library/debian:trixie-slim"  # What docker/Dockerfile.sample starts from.

__all__ = ["BASE_IMAGE", "Sample", "write_sample"]
