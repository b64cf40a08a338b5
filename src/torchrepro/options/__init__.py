"""Every command-line option, declared once. `cli/table.py` says which command takes which."""
