"""The command line: parse it, call the packages below, and print the results."""
