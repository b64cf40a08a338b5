"""Tell others about a night: PyTorch's HUD, GitHub issues, and notifications."""
