"""The reference pages name everything that exists, and link only to what does."""

import re

import pytest
from msgspec import inspect

from lab import ROOT
from torchrepro.cli.options import COMMANDS
from torchrepro.cli.sessions import SESSIONS
from torchrepro.core.config import Platform, Suite

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def keys(schema):
    for field in schema.fields:
        inner = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
        if isinstance(inner, inspect.StructType):
            yield from (f"{field.name}.{key}" for key in keys(inner))
        elif field.name != "extends":
            yield field.name


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("commands.md", [*COMMANDS, *SESSIONS]),
        ("config.md", [*keys(inspect.type_info(Platform)), *keys(inspect.type_info(Suite))]),
    ],
)
def test_the_reference_is_complete(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
