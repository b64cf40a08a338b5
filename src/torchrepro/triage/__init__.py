"""Compare a night with those before it: new failures, their causes, their logs, and the known ones."""
