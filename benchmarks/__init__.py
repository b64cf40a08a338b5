import sys
from pathlib import Path

# Some benchmarks borrow the tests' servers, which import each other as they do under pytest.
sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
