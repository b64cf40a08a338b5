"""From a symptom to its cause: a commit, a fix or a package."""
