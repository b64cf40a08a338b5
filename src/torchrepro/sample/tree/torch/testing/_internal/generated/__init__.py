"""Written by torchgen."""
