"""Which of PyTorch's files can change without a compile. Whatever is not known to be safe is a build input."""

from fnmatch import fnmatchcase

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
    "docs/*",
    ".github/workflows/*",
    "*.md",
    "*.rst",
    "CODEOWNERS",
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


def is_build_input(path: str) -> bool:
    def matches(patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in patterns)

    return matches(_EXCEPT) or not matches(_NO_COMPILE)
