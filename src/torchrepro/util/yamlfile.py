"""Read YAML into typed values, with errors that name the file, the line and the key.

The type decides what a scalar means, not YAML's guess, so `3.10`, `007` and `no` stay text where text is wanted.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from msgspec import inspect as types

from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.masking import without_tokens

MAX_BYTES = 2**20
MAX_VALUES = 200_000
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHAPES = {yaml.ScalarNode: "a single value", yaml.SequenceNode: "a list", yaml.MappingNode: "keys with values"}


def read_yaml(path: Path, schema: Any) -> Any:
    """Read a file as plain data that fits `schema`. Keys may be missing, so that files can be merged first."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB.", "Check that it is the right file.")
    try:
        node = _compose(content)
        return {} if node is None else _YamlReader(path).read(node, types.type_info(schema), "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, and put quotes around values that hold : # * { or [."
        if "\xa0".encode() in content:
            fix = f"The file has a no-break space, which YAML does not take for a space. {fix}"
        # A password that starts with * or ! is read as an alias or a tag, whose name YAML's error quotes.
        problem = re.sub(r" '[\w!-]{2,}'", "", error.problem or "")
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}.", fix) from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.", "Check that it is the right file.") from None


def _compose(content: bytes) -> Any:
    """Parse YAML into nodes.

    libyaml is much quicker. But its errors say less, and its own composer would crash on deep nesting.
    """
    if yaml.__with_libyaml__:

        class Loader(yaml.composer.Composer, yaml.CSafeLoader):
            def __init__(self, stream: bytes) -> None:
                yaml.CSafeLoader.__init__(self, stream)
                yaml.composer.Composer.__init__(self)

        with suppress(yaml.YAMLError):
            return Loader(content).get_single_node()
    return yaml.compose(content, Loader=yaml.SafeLoader)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _as_list(node: yaml.Node, separator: str) -> yaml.Node:
    """Split a single value into a list, since a list may be written as on the command line."""
    if _is_null(node) or not isinstance(node, yaml.ScalarNode):
        return node
    words = dict.fromkeys(word.strip() for word in node.value.split(separator))
    items = [yaml.ScalarNode(node.tag, word, node.start_mark) for word in words]
    return yaml.SequenceNode("tag:yaml.org,2002:seq", items, node.start_mark)


class _YamlReader:
    """Walks the nodes of one file alongside the type that they should have."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0

    def error(self, node: yaml.Node, key: str, cause: str, fix: str = "") -> UsageError:
        problem = without_tokens(f"{key}: {cause}" if key else cause)
        return UsageError(f"{self.path}:{node.start_mark.line + 1}: {problem}.", fix)

    def expect(self, node: yaml.Node, shape: type[yaml.Node], key: str) -> Any:
        """Return the node's content, or raise if it has another shape. An empty node is an empty list or mapping."""
        if _is_null(node) and shape is not yaml.ScalarNode:
            return []
        if not isinstance(node, shape):
            raise self.error(node, key, f"expected {_SHAPES[shape]}, found {_SHAPES[type(node)]}")
        return node.value

    def read(self, node: yaml.Node, schema: types.Type, key: str) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self.error(node, key, f"aliases expand to more than {MAX_VALUES:,} values")
        if isinstance(schema, types.UnionType):  # Only `X | None`: other unions bring their own parser.
            return None if _is_null(node) else self.read(node, schema.types[0], key)
        if isinstance(schema, types.Metadata) and (separator := (schema.extra or {}).get("separator")):
            return self.read(_as_list(node, separator), schema.type, key)
        if isinstance(schema, types.VarTupleType):
            return [self.read(item, schema.item_type, key) for item in self.expect(node, yaml.SequenceNode, key)]
        if isinstance(schema, types.DictType | types.StructType):
            return self.mapping(node, schema, key)
        text = self.expect(node, yaml.ScalarNode, key)
        try:
            return _scalar(text, schema)
        except ValueError as error:
            shown = f"***@{text.rpartition('@')[2]}" if "@" in text and ":" in text else text  # It may hold a login.
            if variable := re.match(r"\w+=", text):  # Its value may be a secret.
                shown = f"{variable[0]}***"
            raise self.error(node, key, f"'{shown}' is not valid", str(error)[0].upper() + str(error)[1:]) from None

    def pairs(self, node: yaml.Node, key: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's key and value nodes by name, with those that `<<` merges in."""
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value in self.expect(node, yaml.MappingNode, key):
            name = self.expect(name_node, yaml.ScalarNode, key)
            if name == "<<":
                merged |= self.pairs(value, key)
            elif name in own:
                raise self.error(name_node, key, f"the key '{name}' appears twice", "Keep one of them.")
            else:
                own[name] = (name_node, value)
        return merged | own

    def mapping(self, node: yaml.Node, schema: types.DictType | types.StructType, key: str) -> dict[str, Any]:
        result = {}
        for name, (name_node, value) in self.pairs(node, key).items():
            if isinstance(schema, types.DictType):
                self.read(name_node, schema.key_type, key)
                value_type = schema.value_type
            else:
                fields = {field.encode_name: field.type for field in schema.fields}
                if name not in fields:
                    raise self.error(name_node, key, f"unknown key '{name}'", suggest(name, fields))
                value_type = fields[name]
            result[name] = self.read(value, value_type, f"{key}.{name}".lstrip("."))
        return result


def _scalar(text: str, schema: types.Type) -> Any:
    """Convert a single value to its type. The text of its ValueError is the fix."""
    if "\0" in text:
        raise ValueError("remove the NUL character.")
    if isinstance(schema, types.Metadata):
        extra = schema.extra or {}
        text = extra.get("aliases", {}).get(text.lower(), text)
        try:
            return extra["parse"](text) if "parse" in extra else _scalar(text, schema.type)
        except ValueError as error:
            raise ValueError(f"expected {extra['means']}." if "means" in extra else f"{error}.") from None
    if isinstance(schema, types.LiteralType):
        if text.lower() not in schema.values:
            raise ValueError(suggest(text, map(str, schema.values)))
        return text.lower()
    if isinstance(schema, types.BoolType):
        if text.lower() not in _BOOLEANS:
            raise ValueError("expected true or false.")
        return _BOOLEANS[text.lower()]
    if isinstance(schema, types.IntType):
        if not re.fullmatch(r"[-+]?[0-9]{1,15}", text) or int(text) < (schema.ge or 0):
            raise ValueError(f"expected a whole number, {schema.ge or 0} or more.")
        return int(text)
    if isinstance(schema, types.StrType) and schema.pattern and not re.search(schema.pattern, text):
        raise ValueError(f"expected text that matches {schema.pattern}.")
    return text
