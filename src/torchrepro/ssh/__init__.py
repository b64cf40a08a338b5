"""The transport of `--on`: one ssh connection, the agent at its far end, and the files sent through it."""
