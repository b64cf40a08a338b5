"""GitHub's REST API: issues, and the artifacts of an Actions run."""
