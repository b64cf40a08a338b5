"""See a failure again: `repro`, the search for a polluting test, and `shell`."""
