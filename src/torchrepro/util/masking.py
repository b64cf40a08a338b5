"""Replace secrets in output with ***, in any spelling, and leave the output's structure and its test ids as they are.

A secret may also be an ordinary word, such as `test`. So only a *token*, a random-looking string that no text holds by
chance, is masked wherever it stands. Any other secret is masked outside test ids and the keys of XML and JSON.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from torchrepro.util.text import credentials_in

SHORTEST = 4
_LONG = 8
_MASK = b"***"
_MAX_HELD = 2**18
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_CHANGE = re.compile(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]")
# Class names, such as TestTorchDlPackCPU and AdaptiveAvgPool2d, change as often as a token does.
_CLASS_NAME = re.compile(r".*Test.*|(?:[A-Z][a-z]{2,})+(?:\d+d?)?[A-Z]*")
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_ESCAPES = {"\n": r"\\+n", "\r": r"\\+r", "\t": r"\\+t", " ": r"\+", "'": "'\"'\"'"}
# What later commands, such as --resume, read from the masked log.
_ID_OR_VERDICT = re.compile(
    rb"(?<![\w/.-])[\w/.-]+\.py::[\w:]+(?:\[\S*\])?|\b(?:FAILED|ERROR|RERUN|Got exit code|No stepcurrent file found)\b"
)
_XML_PART = re.compile(rb"<!\[CDATA\[(.*?)(?:\]\]>|\Z)|(<[^>]*>?)|([^<]+)", re.DOTALL)
_XML_VALUE = re.compile(rb"""(?<![\w:-])([\w:-]+)=(?:"([^"]*)|'([^']*))["']?""")
_XML_STRUCTURE = re.compile(
    rb"name|classname|file|line|type|time(stamp)?|tests|errors|failures|skipped|version|encoding"
)
_JSON_STRING = re.compile(rb'("(?:kind|test|last|piece)": *)?"((?:[^"\\]|\\.)*+)"?(\s*:)?')
_JSON_ID = re.compile(rb"\w+::\S+")


def tokens_in(text: str) -> list[str]:
    """Find the tokens in a text: long runs that change between digits, capitals and small letters unusually often."""
    runs = (run for run in _LONG_RUN.findall(text) if 6 * len(_CHANGE.findall(run)) > len(run))
    return [run for run in runs if not _CLASS_NAME.fullmatch(run)]


def without_tokens(text: str) -> str:
    """Mask what looks like a token in text that an error quotes, such as a value typed in place of a name."""
    for token in tokens_in(text):
        text = text.replace(token, "***")
    return text


class Mask:
    """Masks a set of secrets in text, streams and report files. It is false if there is nothing to mask."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = sorted(set(secrets))
        # The longest first, so that no secret is cut apart by one that it holds.
        forms = sorted({form for secret in self.secrets for form in _forms(secret)}, key=lambda x: (-len(x), x))
        self._patterns = [(_pattern(form), bool(tokens_in(form)), form) for form in forms]
        self._first_words = [_pattern(form.split()[0]) for form in forms if len(form.split()) > 1]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def tokens(self, data: bytes) -> bytes:
        """Mask only the tokens, so that what is left can be parsed as if nothing had been masked."""
        for pattern, is_token, _ in self._patterns:
            if is_token:
                data = pattern.sub(_MASK, data)
        return data

    def output(self, data: bytes) -> bytes:
        """Mask every secret in a program's output."""
        for pattern, is_token, form in self._patterns:
            if is_token:
                data = pattern.sub(_MASK, data)
            elif pattern.search(data):
                data = _outside_ids(pattern, data, whole_words=form.isalpha() and len(form) < _LONG)
        return data

    def text(self, text: str) -> str:
        return self.output(text.encode(errors="replace")).decode(errors="replace") if self and text else text

    def file(self, name: str, content: bytes) -> bytes:
        """Mask a report file. XML and JSON stay well formed, and give each test the same result."""
        if not any(pattern.search(content) for pattern, _, _ in self._patterns):
            return content
        if name.endswith(".xml"):
            return _XML_PART.sub(self._in_xml, self.tokens(content))
        if name.endswith((".json", ".jsonl", ".progress")):
            return _JSON_STRING.sub(self._in_json, self.tokens(content))
        return self.output(content)

    def _in_xml(self, part: re.Match[bytes]) -> bytes:
        if part[2] and not part[2].startswith(b"<!"):
            return _XML_VALUE.sub(lambda one: one[0] if _XML_STRUCTURE.fullmatch(one[1]) else self._in(one), part[2])
        return self._in(part)

    def _in_json(self, string: re.Match[bytes]) -> bytes:
        return string[0] if string[1] or string[3] or _JSON_ID.fullmatch(string[2]) else self._in(string)

    def _in(self, match: re.Match[bytes]) -> bytes:
        """Return the matched text, with its last group masked."""
        start, end = match.span(match.lastindex or 0)
        data = match.string
        return data[match.start() : start] + self.output(data[start:end]) + data[end : match.end()]

    def whole_pieces(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Cut a stream into pieces that can be masked one by one, as no secret or test id spans two of them."""
        if not self:
            yield from chunks
            return
        held = b""
        for chunk in chunks:
            data = held + chunk
            line = data.rfind(b"\n") + 1
            starts = (found.start() for word in self._first_words if (found := word.search(data, line)))
            cut = max(line, data.rfind(b" ", line, min(starts, default=len(data))) + 1)
            if len(data) - cut > 2 * _MAX_HELD:  # A line with no end must not fill the memory.
                data = data[:cut] + self.output(data[cut:])
                cut = max(cut, len(data) - _MAX_HELD)
            held = data[cut:]
            yield data[:cut]
        yield held


def _forms(secret: str) -> Iterator[str]:
    """Yield the secret, and those parts and encodings of it that programs print."""
    secret = secret.strip()
    parts = {secret, *(line.strip() for line in secret.splitlines()), *credentials_in(secret)}
    parts |= set(map(unquote, parts))
    for part in parts:
        if len(part) >= SHORTEST:
            yield part
        if len(part) >= _LONG:
            yield from _in_base64(os.fsencode(part))
        for token in tokens_in(part):  # pytest and unittest leave out the middle of a long string.
            yield from (token, token[:_LONG], token[-_LONG:])


def _in_base64(data: bytes) -> Iterator[str]:
    """Yield the data in base64: alone, and inside something longer, where it starts at any of three offsets."""
    yield base64.b64encode(data).decode()
    for skipped in range(3):
        yield base64.b64encode(data[skipped : skipped + (len(data) - skipped) // 3 * 3]).decode()


def _pattern(form: str) -> re.Pattern[bytes]:
    return re.compile(b"".join(map(_spellings, form)))


def _spellings(character: str) -> bytes:
    """Make a pattern for a character as it is, or as XML, a URL, JSON, Python or a shell escapes it, once or more."""
    raw, code = os.fsencode(character), ord(character)
    if raw.isalnum():
        return raw
    halves = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    octets = raw.hex(" ").split()
    escaped = [
        rf"(?i:(?:&(?:amp;)*#x0*{code:x};|#x{code:02x}|\\+[xu]0*{code:x}))",
        rf"&(?:amp;)*(?:#0*{code}|{_ENTITIES.get(character, '#')});",
    ]
    for start, units in (("%(?:25)*", octets), (r"\\+x", octets), (r"\\+u", halves)):
        escaped.append("(?i:" + "".join(start + digits for digits in units) + ")")
    if character in _ESCAPES:
        escaped.append(_ESCAPES[character])
    return b"(?:" + "|".join(escaped).encode() + rb"|\\{0,7}" + re.escape(raw) + b")"


def _outside_ids(pattern: re.Pattern[bytes], data: bytes, whole_words: bool) -> bytes:
    """Mask each match that is not part of a test id or of the runner's own words, such as FAILED."""

    def masked(found: re.Match[bytes]) -> bytes:
        start, end = found.span()
        before = data[max(0, start - 3) : start]
        if re.search(rb"\\[nrt]\Z|%..\Z", before):  # An escape such as \n or %20 ends in a letter, but is no word.
            before = b""
        if whole_words and re.search(rb"\w", before[-1:] + data[end : end + 1]):
            return found[0]
        near = _ID_OR_VERDICT.finditer(data, max(0, start - 500, data.rfind(b"\n", 0, start)), end + 500)
        return found[0] if any(kept.start() <= start and end <= kept.end() for kept in near) else _MASK

    return pattern.sub(masked, data)
