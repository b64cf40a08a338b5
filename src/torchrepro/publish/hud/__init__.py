"""Results for PyTorch's HUD."""
