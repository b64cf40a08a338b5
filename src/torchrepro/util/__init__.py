"""Small tools that know nothing of PyTorch: errors, text, files and processes."""
