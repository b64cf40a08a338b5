import re
from collections import Counter

from lab import ROOT


def test_no_package_has_more_than_15_modules():
    source = ROOT / "src/torchrepro"
    sizes = Counter(path.parent.relative_to(source).as_posix() for path in source.rglob("*.py"))
    crowded = {name for name, size in sizes.items() if size > 15 and not name.startswith("sample/tree")}
    assert crowded <= {"cli/commands"}


def test_a_name_stands_for_one_class():
    sources = [path for path in (ROOT / "src").rglob("*.py") if "tree" not in path.parts]
    names = Counter(name for path in sources for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
