"""One module for each command, whose function `run` carries it out. `cli/table.py` lists them."""
