"""The harness of the files in test/."""
