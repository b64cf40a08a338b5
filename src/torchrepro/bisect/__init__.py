"""Find the commit or the package that broke a test or the build, fixed it, or changed a metric.

`questions` turns a request into a question for each test, and `driver` answers them. Below those, from the top down:

    failure/, metric/   the search for a test that changed its state, and for a step in a number
    packages/           the search among packages, when no commit is to blame
    repositories/       the search in a project, a submodule or a pin
    builds/             the search for a build that fails
    prober, clues       run a test at a point of the range, and guess which commits are likely
    judge               store the trials, and sort them into good and bad. hang_limits and stored_trials serve it
    rounds              run probes side by side, with other tests in their import. riders, runs and habits serve it
    point_images        the image of each point
    commits/            the range, its ends, and where binaries come from

A commit is native if it changes a build input, such as C++, and so needs a compile. Any other commit can be tested by
laying its Python over an image that exists.
"""
