"""One issue for each culprit in the operator's repository, and a draft for upstream."""
