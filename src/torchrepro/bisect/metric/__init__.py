"""The search for a step in a number: time, memory, or one that the check prints."""
