"""Forward to `bisect_markdown`."""

from torchrepro.report.bisect_markdown import package_blocks

__all__ = ["package_blocks"]
