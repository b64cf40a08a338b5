"""Each public module is a benchmark: `measure(bench)` yields measurements. `add_options(parser)` is optional."""

import sys
from pathlib import Path

# Some benchmarks borrow the tests' servers and histories, which import each other as they do under pytest.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "tests")]
