#!/usr/bin/env python3
"""Write the parts of the manual that come from the code: commands, options, config keys, JSON keys and verdicts.

A page marks such a part with the lines `<!-- generated: NAME -->` and `<!-- end -->`. `parts` says what each name gets.
"""

import bootstrap

if __name__ == "__main__":
    bootstrap.enter_script()  # The imports below need the pinned environment.

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from msgspec import inspect as types

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.cli.table import COMMAND_SECTIONS, GROUPS
from torchrepro.config.published import PublishedConfig
from torchrepro.config.schema import Category, PlatformFile, Suite
from torchrepro.model.record import Case, Record
from torchrepro.options.declaration import Option, flag
from torchrepro.relay.messages import PartnerResult
from torchrepro.repro.repro import Reproduction
from torchrepro.triage.logs import FailureLog
from torchrepro.triage.result import Triage

_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def commands() -> Iterator[str]:
    for title, section in COMMAND_SECTIONS.items():
        yield from ("", f"## {title}", "")
        for name, command in section.items():
            yield f"- `{name}`: {command.help}"


def options() -> Iterator[str]:
    for group in GROUPS:
        title = str(group.__doc__).splitlines()[0].removesuffix(".")
        yield from ("", f"### {title}", "")
        for name, option in group.declared().items():
            yield _option(name, option)


def _option(name: str, option: Option) -> str:
    usage = option.metavar if option.positional else f"{flag(name)} {option.metavar}".strip()
    if option.many:
        usage += "..."
    if option.short:
        usage = f"{option.short}, {usage}"
    meaning = option.help
    if option.repeats:
        meaning += "; may be repeated"
    if option.from_environment:
        meaning += f"; also `TORCHREPRO_{name.upper()}`"
    return f"- `{usage}`: {meaning}"


def verdicts() -> Iterator[str]:
    yield from ("| Verdict | Meaning | What to do |", "|---|---|---|")
    for name, verdict in VERDICTS.items():
        yield f"| `{name}` | {verdict.meaning} | {verdict.what_to_do} |"


def config_keys(section: type, prefix: str = "") -> Iterator[str]:
    """List a section's keys with their descriptions, and then the keys of the sections inside it."""
    described = _descriptions(section)
    inner_lines: list[str] = []
    for field in _fields(section):
        key, inner = prefix + field.encode_name, _struct_in(field.type)
        if field.name in described:
            yield f"- `{key}`: {described[field.name]}"
        elif inner:
            is_by_name = isinstance(field.type, types.DictType)
            inner_lines += config_keys(inner, f"{key}.NAME." if is_by_name else f"{key}.")
        else:
            raise SystemExit(f"{section.__name__}.{field.name} has no description. Put a string on the line below it.")
    yield from inner_lines


def _descriptions(section: type) -> dict[str, str]:
    """Read the string below each field from the source, because Python does not keep those."""
    found = {}
    for base in section.__mro__:
        if base.__module__ != section.__module__:
            continue
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = text
    return found


def json_keys(struct: type, *nested: str) -> Iterator[str]:
    """List a document's keys, and those of the objects under the `nested` ones."""
    yield _listed("Keys:", struct)
    by_name = {field.encode_name: field.type for field in _fields(struct)}
    for name in nested:
        inner = _struct_in(by_name[name])
        assert inner, f"{name} holds no object."
        yield from ("", _listed(f"In `{name}`:", inner))


def _listed(lead: str, struct: type) -> str:
    names = ", ".join(f"`{field.encode_name}`" for field in _fields(struct))
    return textwrap.fill(f"{lead} {names}.", 120)


def _fields(struct: type) -> tuple[types.Field, ...]:
    info = types.type_info(struct)
    assert isinstance(info, types.StructType)
    return info.fields


def _struct_in(info: types.Type) -> type | None:
    """Find the struct that a field holds, alone or in a list or a mapping."""
    match info:
        case types.StructType():
            return info.cls
        case types.UnionType():
            return _struct_in(info.types[0])
        case types.DictType():
            return _struct_in(info.value_type)
        case types.CollectionType():
            return _struct_in(info.item_type)
    return None


def parts() -> dict[str, Iterator[str]]:
    return {
        "commands": commands(),
        "options": options(),
        "verdicts": verdicts(),
        "platform": config_keys(PlatformFile),
        "suite": config_keys(Suite),
        "category": config_keys(Category),
        "published": config_keys(PublishedConfig),
        "record": json_keys(Record, "counts", "image", "steps"),
        "case": json_keys(Case),
        "triage": json_keys(Triage, "new", "causes"),
        "repro": json_keys(Reproduction),
        "logs": json_keys(FailureLog),
        "finding": json_keys(Finding, "evidence", "culprit_packages", "metric"),
        "partner": json_keys(PartnerResult, "test_results"),
    }


def stale_pages() -> dict[Path, str]:
    """Return the new text of each page whose generated parts are out of date."""
    texts = {name: "\n".join(lines).strip() for name, lines in parts().items()}
    stale = {}
    for page in sorted(bootstrap.ROOT.glob("docs/**/*.md")):
        old = page.read_text(encoding="utf-8")
        new = _PART.sub(lambda part: f"{part[1]}\n{texts[part[2]]}\n\n{part[3]}", old)
        if new != old:
            stale[page] = new
    return stale


def main() -> None:
    for page, text in stale_pages().items():
        page.write_text(text, encoding="utf-8")
        print(f"Wrote {page.relative_to(bootstrap.ROOT)}")


if __name__ == "__main__":
    main()
