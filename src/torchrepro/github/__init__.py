"""GitHub's REST API: one client, and on top of it issues and the artifacts of Actions runs."""
