"""Keep one issue for each culprit in the operator's own repository, and draft a bug report for PyTorch."""
