"""Bisect a check of the user's own between versions that exist already. Nothing is compiled.

The search goes over the releases, then over the nights whose wheels the index still has, and then over the Python
commits between the two wheels that are left. Each stage proves its own pair, so whatever stops a later one leaves an
answer.

    request     whether a request is of this kind, and its two ends
    driver      the record, around the search and its finding
    search      the stages in turn
    failure     a stage of the search for a failure
    metric      the same for a number
    commits     the last stage, and the ways to go on from it
    shelf       the versions in order, and the image of each
"""
