"""The container registry: a client, and an index of its tags."""
