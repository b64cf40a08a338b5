"""The values that every layer shares: plans, records and runs."""
