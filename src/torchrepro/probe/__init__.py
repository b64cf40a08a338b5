"""Run one test or check on one image, and say how it went.

`probe` defines the values, and `runner` runs them. `bisect`, `repro` and the search for a polluter all go through it.
"""
