"""From a failing test to the commit that broke it. `search` and `strategy` decide; the rest acts."""
