"""Keep and find runs, on this host and in the registry."""
