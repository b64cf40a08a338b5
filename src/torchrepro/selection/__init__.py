"""Which tests to run."""
