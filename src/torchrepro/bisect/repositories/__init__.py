"""Search repositories other than PyTorch's: a project of the user's, a submodule, or the target of a pin.

What is tested is one commit of each repository. A search moves one of them and holds the others still, so it is the
search of `failure/`, with its proof, on another `History`.

    whose       one test's search where the project moved too
    sides       cross the ends, to tell whose change it is
    in_step     both histories by date, where neither end of one goes with the other's
    inside      go on in the submodule or the pin that a culprit moved
    histories   how each kind of repository gets its images
    oracle      run a test on a few images, for `sides` and `in_step`
"""
