"""Where runs are kept and found: on this host and in the registry."""
