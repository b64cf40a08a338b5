"""Make an image of a PyTorch that exists already, for --torch, and add the packages of --pip to any image.

    names      what a name stands for: a release, a night, a wheel file, an environment or an image
    setting    the platform and the engine, where the user named none
    catalog    the published wheels, and the build of each that suits this host
    pythons    the Python for a wheel, and the image or the interpreter that has it
    uv         resolving and installing, on the host
    install    one image, and how to find it again with no network
    for_runs   the image of a command's --torch, or of a record

Nothing here needs git, but for the sources of PyTorch's own tests.
"""
