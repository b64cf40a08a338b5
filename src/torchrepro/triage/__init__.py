"""Compare a night with those before it: its new failures, their causes and logs, and the known failures."""
