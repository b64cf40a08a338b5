"""Accepted by run_test.py, yet it runs nothing and exits 0, as some of PyTorch's files do."""

if __name__ == "__main__":
    print("This file has no tests of its own to run.")
