"""Send results to PyTorch's HUD, through its Cross-Repository CI Relay (CRCR)."""
