"""Every way to get an image of a commit."""
