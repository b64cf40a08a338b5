"""The manual names only what exists, and its generated parts match the code."""

import re
import subprocess

import pytest
from msgspec import Struct

import reference
from lab import PAGES, ROOT
from torchrepro.cli.table import OPTIONS
from torchrepro.config.loader import load_config
from torchrepro.options.declaration import flag

# Those of nox, invoke, other programs and this repository's checks.
OTHER_FLAGS = {
    *("--help", "--help-all", "--completion", "--version", "--all", "--coverage", "--compile", "--rounds"),
    *("--real-pytorch", "--test-seconds", "--pytorch-tree", "--cases", "--failures", "--build-folder", "--keep-site"),
    *("--authfile", "--partition", "--torch-wheel"),
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_the_generated_parts_are_current():
    assert [page.name for page in reference.stale_pages()] == [], "Run scripts/reference.py."


def test_each_generated_part_is_on_one_page():
    marked = [name for page in PAGES for name in re.findall(r"<!-- generated: (\w+) -->", page.read_text())]
    assert sorted(marked) == sorted(reference.parts())


class Undescribed(Struct):
    colour: str


def test_a_config_key_needs_a_description():
    with pytest.raises(SystemExit, match="colour has no description"):
        list(reference.config_keys(Undescribed))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_the_options_in_the_prose_exist():
    known = OTHER_FLAGS | set(map(flag, OPTIONS))
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]  # It also quotes other programs.
    named = {(page.name, word) for page in pages for word in re.findall(r"(?<![\w-])--[a-z][\w-]*", prose(page))}
    assert [(page, word) for page, word in named if word not in known] == []


def test_the_paths_in_the_contributors_guide_exist():
    paths = re.findall(r"`([\w.-]+/[\w./-]*)`", prose(ROOT / "CONTRIBUTING.md"))
    assert len(paths) > 30
    folders = (ROOT, ROOT / "src/torchrepro")
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_code_points_only_to_pages_that_exist():
    search = ["git", "grep", "-oE", r"docs/(reference/)?[a-z-]+\.md", "--", ":!tests"]
    found = subprocess.check_output(search, cwd=ROOT, text=True).splitlines()
    assert [line for line in found if not (ROOT / line.partition(":")[2]).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*/[!_]*.yml")), ids=lambda path: path.stem)
def test_each_shipped_platform_and_suite_loads(path):
    is_suite = path.parent.name == "suites"
    config = load_config("rocm-wheel", suite_name=path.stem) if is_suite else load_config(path.stem)
    assert config.suite.categories
