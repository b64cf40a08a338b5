"""Split names and paths into the words that they share."""

import re
from functools import lru_cache

_PIECE = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*[a-z]?(?![a-z])|[A-Z]?[a-z]+")
_FILLER = frozenset(("test", "torch", "aten", "ten", "a", "src", "csrc", "native", "init", "op", "impl", "kernel"))


@lru_cache(2**16)
def split_name(name: str) -> tuple[str, ...]:
    """Split a name into words, without filler: `BinaryOpsKernel` and `test_binary_ops` both give `binary`."""
    words = (_singular(piece.lower()) for piece in _PIECE.findall(name))
    return tuple(word for word in words if word not in _FILLER)


def _singular(word: str) -> str:
    return word[:-1] if word.endswith("s") and not word.endswith("ss") and word not in ("mps", "abs", "cos") else word
