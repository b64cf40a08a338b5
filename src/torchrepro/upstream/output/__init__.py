"""Read what a build or a test run printed and wrote."""
