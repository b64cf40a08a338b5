"""Find where along an axis something changes. There is no I/O here: the caller's oracle runs the probes."""
