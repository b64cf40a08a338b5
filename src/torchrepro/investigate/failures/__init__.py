"""Reading a run's failures: their causes, their logs, and whether they are known."""
