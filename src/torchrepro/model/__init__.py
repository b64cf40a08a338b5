"""The values that every layer shares: plans, records, runs, test ids and variables."""
