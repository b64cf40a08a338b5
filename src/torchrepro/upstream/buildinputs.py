"""Which of PyTorch's files can change without a compile. Whatever is not known to be safe is a build input."""

from fnmatch import fnmatchcase

_PROSE = ("docs/*", ".github/workflows/*", "*.md", "*.rst", "CODEOWNERS")
_NO_COMPILE = (
    "torch/*.py",
    "test/*.py",
    "test/*.expect",
    "test/*.json",
    "test/*.yaml",
    "test/dynamo_expected_failures/*",
    "test/dynamo_skips/*",
    "test/inductor_expected_failures/*",
    "test/inductor_skips/*",
    "tools/testing/*.py",
    "tools/stats/*.py",
    "benchmarks/*.py",
    *_PROSE,
)
# Python that the build runs, compiles in, or writes.
_EXCEPT = (
    "torch/csrc/*",
    "torch/lib/*",
    "torch/_native/*",
    "torch/_vendor/*",
    "torch/utils/hipify/*",
    "torch/version.py",
    "test/cpp/*",
    "third_party/*",
)


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def is_build_input(path: str) -> bool:
    return _matches(path, _EXCEPT) or not _matches(path, _NO_COMPILE)


def is_prose(path: str) -> bool:
    """Neither the build nor a test run reads it."""
    return _matches(path, _PROSE) and not path.startswith(("test/", "torch/"))
