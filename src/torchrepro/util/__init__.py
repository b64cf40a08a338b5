"""Small tools that know nothing of PyTorch: errors, text, files, processes and HTTP."""
