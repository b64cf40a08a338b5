"""The search for a test or check that has changed its state. `strategy` chooses the probes, and `search` leads it."""
