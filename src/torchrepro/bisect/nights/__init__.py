"""Investigating a night: which failures to bisect, in which order, and the answers that are kept with it."""
