"""Each public module is a benchmark: `measure(bench)` yields measurements. `add_options(parser)` is optional."""
