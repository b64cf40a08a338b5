"""The command `investigate`: triage a night, then bisect its new failures within a time budget.

It never changes a record, a conclusion or what the HUD is told.
"""
