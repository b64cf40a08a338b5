"""Find the commit that broke the build.

request    the question that a failed build or --build asks, and the record of its search
search     show the error on the bad end, find where it begins, and prove that
suspects   what the error and each commit's changes say about where to look
prober     run the part of the build that failed, within the budget, and judge it by its error
"""
