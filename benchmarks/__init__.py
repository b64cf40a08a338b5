"""Each public module is a benchmark: `measure(bench)` yields measurements. `add_options(parser)` is optional."""

import sys
from pathlib import Path

# Some benchmarks borrow the tests' servers, which import each other as they do under pytest.
sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
