"""Find the files whose includes may lead elsewhere, because a header has come or gone.

ninja knows only the headers that an object has used. It cannot see a new one that comes earlier on the include path, or
one that `__has_include` asks about. So the files that name such a header are given a new time.
"""

import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".def")
SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".S")
_DIRECTIVE = re.compile(rb"#(?:.*\\\r?\n)*.*")  # Also a #define, which an #include may use.
_SPELLING = re.compile(r'(["<])([^\s"<>]+)[">]')


def is_includable(name: str) -> bool:
    """A source may be included too, and a file with no suffix may hide one of the standard library's."""
    has_no_suffix = "." not in posixpath.basename(name) and not name.startswith("build/")
    return (name.endswith(HEADERS + SOURCES) or has_no_suffix) and ".git/" not in name


def includers(tree: Path, files: Iterable[str], moved: Collection[str]) -> list[str]:
    """Pick the files that name one of those that have `moved`, by a path that could lead to it."""
    by_base = defaultdict(list)
    for name in moved:
        by_base[posixpath.basename(name)].append(f"/{name}")

    def leads_there(file: str, bracket: str, spelling: str) -> bool:
        if not (candidates := by_base.get(posixpath.basename(spelling))):
            return False
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(file), spelling))
        if bracket == '"' and beside not in moved and (tree / beside).is_file():  # Nothing comes before that.
            return False
        ending = "/" + posixpath.normpath(spelling).rpartition("../")[2]
        return any(candidate.endswith(ending) for candidate in candidates)

    def names_one(file: str) -> bool:
        try:
            directives = b"\n".join(_DIRECTIVE.findall((tree / file).read_bytes())).decode("latin-1")
        except OSError:  # A folder, or a link to nothing.
            return False
        return any(leads_there(file, *found) for found in _SPELLING.findall(directives))

    return list(filter(names_one, files)) if moved else []


def system_headers(build: Path) -> list[str]:
    """List the files outside the tree that ninja has seen an object include."""
    log = (build / ".ninja_deps").read_bytes() if (build / ".ninja_deps").is_file() else b""
    paths, at = [], 16
    while at + 4 <= len(log):
        (size,) = struct.unpack_from("=I", log, at)
        if not size >> 31:  # A path and its checksum. The other entries list an object's files.
            paths.append(log[at + 4 : at + size].partition(b"\0")[0].decode(errors="replace"))
        at += 4 + size % 2**31
    return [path for path in paths if Path(path).is_absolute() and not path.startswith(f"{build.parent.as_posix()}/")]
