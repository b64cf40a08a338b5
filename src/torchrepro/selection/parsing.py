"""Parse what one source file defines, imports and mentions. None of its code is run."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import Struct

from torchrepro.selection.trees import NATIVE, OPERATOR_LISTS

OPERATOR = "op:"  # Marks a name that Python can call.
WORD = re.compile(r"[A-Za-z_]\w{2,60}", re.ASCII)
_PYTHON_DEFINITION = re.compile(
    r"^([ \t]*)(?:async[ \t]+)?(?:def|class)[ \t]+(\w+)|^([A-Za-z_]\w*)(?::[^=\n]+)? = ", re.MULTILINE
)
_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+([\w.]+)[ \t]+import[ \t]+(\([^)]*\)|.*)|^[ \t]*import[ \t]+([\w.]+)", re.MULTILINE
)
_DOTTED = re.compile(r"\btorch(?:\.\w+)+")
_NATIVE_CALL = re.compile(r"\b(?:_C|_VF|_nn|aten|torch)\.(\w+)\(")
_OPINFO = re.compile(r"""\b\w*(?:Op|Func|func)Info\(\s*(?:name=)?["']([\w.]+)["']""")
_OPERATOR_ENTRY = re.compile(r"^- (?:func|name): *(\w+)", re.MULTILINE)
# TORCH_IMPL_FUNC(add_out)(...) defines add_out.
_DEFINING_MACRO = re.compile(r"\s*TORCH_\w*FUNC2?\s*\(\s*(\w+)")
_DECLARED = re.compile(r"(\w+)\s*(?:<[^()]*>)?\s*\(")
_REGISTRATION = re.compile(r"\b\w*REGISTER_\w*DISPATCH\w*\(\s*(\w+)\s*,([^;\n]*(?:\n[^;\n]*)?)")
_BINDING = re.compile(
    r"""(?:\.(?:def\w*|impl)\s*\(\s*(?:TORCH_SELECTIVE_\w+\()?|\{\s*)"(?:\w+::)?(\w+)[^"\n]*"\)?\s*,"""
)
_BINDING_REACH = 600


class Definition(Struct, array_like=True, frozen=True):
    """A function, class or operator, with its lines and the names that it uses."""

    name: str
    first_line: int
    last_line: int
    uses: list[str] = []


class Facts(Struct, frozen=True):
    """What the index keeps of one file."""

    definitions: list[Definition] = []
    words: dict[str, int] = {}
    modules: dict[str, int] = {}  # Imported or spelled out. A relative import keeps its dots.
    opinfos: list[str] = []


class _Lines:
    def __init__(self, text: str) -> None:
        self._starts = [match.end() for match in re.finditer("\n", text)]

    def at(self, offset: int) -> int:
        return bisect_right(self._starts, offset) + 1


def _uses(text: str) -> list[str]:
    return sorted(set(WORD.findall(text)))


@cache
def native_parser() -> Any | None:
    """Return tree-sitter's parser and query, or None if it is not installed. CUDA's grammar includes C++."""
    try:
        import tree_sitter
        import tree_sitter_cuda
    except ImportError:
        return None
    language = tree_sitter.Language(tree_sitter_cuda.language())
    return tree_sitter.Parser(language), tree_sitter.QueryCursor(
        tree_sitter.Query(language, "(function_definition) @f")
    )


def parse(path: str, content: bytes) -> Facts:
    """Read the facts of a Python file, a C++ or CUDA file, or one of the YAML lists of operators."""
    text = content.decode("latin-1")  # So that offsets are those of the bytes.
    words = Counter(WORD.findall(text))
    if path.endswith(OPERATOR_LISTS):
        return Facts(list(_operator_entries(text)))
    if path.endswith(NATIVE):
        return Facts([*_native_functions(content, text), *_registrations(text)], words)
    return Facts(
        list(_python_definitions(text)), words, _modules(text), _OPINFO.findall(text) if "Info(" in text else []
    )


def _python_definitions(text: str) -> Iterator[Definition]:
    """Find definitions by indentation, which is ten times as fast as `ast` and reads any syntax."""
    lines = _Lines(text)
    open_ones: list[tuple[int, str, int]] = []
    found = [(len(m[1] or ""), m[2] or m[3], m.start()) for m in _PYTHON_DEFINITION.finditer(text)]
    for indent, name, offset in [*found, (0, "", len(text))]:
        while open_ones and open_ones[-1][0] >= indent:
            depth, closed, start = open_ones.pop()
            calls = []
            if depth == 0:
                calls = sorted({OPERATOR + call for call in _NATIVE_CALL.findall(text, start, offset)})
            yield Definition(closed, lines.at(start), lines.at(offset - 1), calls)
        open_ones.append((indent, name, offset))


def _modules(text: str) -> Counter[str]:
    modules = Counter(_DOTTED.findall(text))
    for package, names, whole in _IMPORT.findall(text):
        separator = "" if package.endswith(".") else "."
        modules.update([whole] if whole else [package + separator + name for name in re.findall(r"\w+|\*", names)])
    return modules


def _operator_entries(text: str) -> Iterator[Definition]:
    """Yield each operator. It uses the kernels that it dispatches to, by default the one of its name."""
    lines, entries = _Lines(text), list(_OPERATOR_ENTRY.finditer(text))
    for entry, end in zip(entries, [*(later.start() for later in entries[1:]), len(text)], strict=False):
        body = re.sub(r"#.*", "", text[entry.end() : end].partition("\n")[2])
        uses = _uses(f"{entry[1]} {entry[1]}_out {body}")
        yield Definition(OPERATOR + entry[1], lines.at(entry.start()), lines.at(end - 1), uses)


def _native_functions(content: bytes, text: str) -> Iterator[Definition]:
    tools = native_parser()
    if tools is None:
        return
    parser, query = tools
    tree = parser.parse(content)
    lines = _Lines(text)
    for node in query.captures(tree.root_node).get("f", []):
        body = node.child_by_field_name("body")
        head = text[node.start_byte : body.start_byte] if body else ""
        declarator = node.child_by_field_name("declarator")
        named = _DEFINING_MACRO.match(head) or (
            declarator and _DECLARED.search(text, declarator.start_byte, declarator.end_byte)
        )
        if body and named and not named[1].isupper():
            yield Definition(
                named[1],
                lines.at(node.start_byte),
                lines.at(node.end_byte),
                _uses(text[body.start_byte : body.end_byte]),
            )


def _registrations(text: str) -> Iterator[Definition]:
    """Yield the links that macros and strings make: a dispatch stub to its kernel, a name to its binding."""
    lines = _Lines(text)
    for match in _REGISTRATION.finditer(text):
        yield Definition(match[1], lines.at(match.start()), lines.at(match.end()), _uses(match[2]))
    bindings = list(_BINDING.finditer(text)) if ".def" in text or ".impl" in text or "METH_" in text else []
    for match, following in zip(bindings, [*(later.start() for later in bindings[1:]), len(text)], strict=False):
        end = min(following, match.end() + _BINDING_REACH)
        yield Definition(OPERATOR + match[1], lines.at(match.start()), lines.at(end), _uses(text[match.end() : end]))
