"""Forward to `bisect_markdown`."""

from torchrepro.report.bisect_markdown import host_folders

__all__ = ["host_folders"]
