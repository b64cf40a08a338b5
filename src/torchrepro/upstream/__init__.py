"""PyTorch's repository: its git history, its source tree and how to call its test runner."""
