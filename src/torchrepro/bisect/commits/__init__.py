"""The range of commits between two ends, and where the binaries for its commits come from."""
