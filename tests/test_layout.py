from collections import Counter

from lab import ROOT


def test_no_package_has_more_than_15_modules():
    source = ROOT / "src/torchrepro"
    sizes = Counter(path.parent.relative_to(source).as_posix() for path in source.rglob("*.py"))
    crowded = {name for name, size in sizes.items() if size > 15 and not name.startswith("sample/tree")}
    assert crowded <= {"cli/commands"}
