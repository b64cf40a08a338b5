"""Build, find and describe the images that tests run in.

A *toolchain image* holds the compilers and dependencies. A *commit image* adds one PyTorch to it, with the sources in
/pytorch. An *overlay* is a commit image with other Python files laid over it, which needs no compile.

Start at build.py for how an image is made, and at under_test.py for how a command finds one.
"""
