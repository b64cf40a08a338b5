"""The command `investigate`: triage a night, then bisect its new failures within a time budget."""
