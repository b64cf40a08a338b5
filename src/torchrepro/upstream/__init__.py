"""What PyTorch offers: its git history, its test runner and its reports."""
