"""Plan, run and record builds and tests."""
