"""Choose which tests to run: the fixed tiers, and the ranking behind the delta tier."""
