"""The axes of packages and of their releases, for a failure that the environment causes."""
