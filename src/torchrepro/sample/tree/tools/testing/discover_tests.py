"""The names that test/run_test.py accepts."""

from pathlib import Path

TEST_ROOT = Path(__file__).resolve().parents[2] / "test"
# Files in these folders are run through a top-level file, such as test_autograd.
BLOCKED_FOLDERS = ("ao/", "autograd/", "fx/", "jit/", "package/", "quantization/")
BLOCKED_NAMES = ("test_determination", "distributed/test_c10d_spawn")


def discover_tests():
    names = (path.relative_to(TEST_ROOT).with_suffix("").as_posix() for path in TEST_ROOT.rglob("test_*.py"))
    return sorted(name for name in names if not name.startswith(BLOCKED_FOLDERS) and name not in BLOCKED_NAMES)


TESTS = discover_tests()

if __name__ == "__main__":
    print(TESTS)
