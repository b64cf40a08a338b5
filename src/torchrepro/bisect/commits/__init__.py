"""The axis of commits: the range between two ends, and an image for each point of it."""
