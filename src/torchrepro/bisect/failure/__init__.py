"""The search for a test or check that has changed its state. `strategy` decides; the rest acts."""
