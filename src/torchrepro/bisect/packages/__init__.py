"""The search among packages, and among one package's releases, for a failure that the environment causes."""
