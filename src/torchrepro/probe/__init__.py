"""Run one test or check on one image, and say how it went."""
