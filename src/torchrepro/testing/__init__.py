"""Choose tests, plan them, and run or replay the plan."""
