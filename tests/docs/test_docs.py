"""The reference pages name everything that exists, and link only to what does."""

import re

import pytest
from msgspec import inspect

from lab import PAGES, ROOT, TORCHREPRO
from torchrepro.cli.table import COMMANDS
from torchrepro.config.loader import load_config
from torchrepro.config.schema import Platform, Suite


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
        ("commands.md", [*COMMANDS]),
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


def test_adding_a_platform_and_a_suite_takes_the_documented_files_and_nothing_else(podman, new_machine):
    machine, page = new_machine(), (ROOT / "docs/config.md").read_text()
    for name, content in re.findall(r"```yaml\n# (mine/\S+)\n(.*?)```", page, re.DOTALL):
        (machine.path / name).parent.mkdir(parents=True)
        (machine.path / name).write_text(content)
    machine.call(*TORCHREPRO, "sample", "upstream")
    (command,) = re.findall(r"```sh\nscripts/invoke (.*)\n```", page)
    _, tests = machine.call(*TORCHREPRO, *command.split(), "--json").json["runs"]
    assert [step["test"] for step in tests["steps"]] == ["test_torch", "test_ops"]
    assert (tests["platform"], tests["steps"][0]["env"]["PYTHONHASHSEED"]) == ("strict", "0")


def test_each_systems_example_config_loads():
    first_cells = "".join(re.findall(r"^\| \*\*.*?\|", (ROOT / "docs/systems.md").read_text(), re.MULTILINE))
    examples = re.findall(r"`(?:\w+/)?([\w-]+)\.yml`", first_cells)
    assert first_cells.count("**") == 2 * 5
    for name in examples:
        is_suite = (ROOT / f"config/suites/{name}.yml").exists()
        config = load_config("rocm-wheel", suite_name=name) if is_suite else load_config(name)
        assert config.suite.categories
