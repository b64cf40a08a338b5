"""What one invocation shares: its config, engine, upstream and commit."""
