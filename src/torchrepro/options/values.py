"""Parse the value of an option. Each parser raises a ValueError that says what it expected."""

import os
import re
import shlex
from collections.abc import Callable
from urllib.parse import urlsplit

from torchrepro.model.testid import test_name
from torchrepro.model.variables import secrets_in, split_variables
from torchrepro.options.revision import GIT_NAME, revision
from torchrepro.util.text import EMAIL_PATTERN, without_credentials
from torchrepro.util.units import parse_duration, parse_size

_KEYWORD_LETTER = r"[\w:+.\[\]\\/-]"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    """Return a parser that accepts only text which matches the whole pattern."""

    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.strip()):
            raise ValueError(f"expected {expected}")
        return text.strip()

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    return matching("|".join(choices), f"one of {', '.join(choices)}")


def separated_by_commas(parse: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(dict.fromkeys(map(parse, text.split(","))))


def git_name(text: str) -> str:
    return matching(GIT_NAME, "a commit, tag or branch")(text)


def test_file(text: str) -> str:
    name = test_name(text.strip())
    if not re.fullmatch(r"\w[\w/-]{0,200}", name):
        raise ValueError("expected a test file such as test_nn; use -k to choose cases in it")
    return name


def count(text: str) -> int:
    return int(matching(r"[1-9][0-9]{0,4}", "a number from 1 to 99999")(text))


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def depth(text: str) -> int:
    return int(matching("1?[0-9]|20", "a number from 0 to 20")(text))


def command(text: str) -> str:
    """Check a --command: one program with its arguments, and no secret or shell syntax."""
    if len(text) > 50_000 or re.search("[\0\ud800-\udfff]", text):
        raise ValueError("expected at most 50,000 characters of UTF-8; --script takes a file")
    line = split_variables(text)[1]
    if secrets_in(without_credentials(line)):
        raise ValueError("""its secret would be stored; give that by --env NAME, and write sh -c '... "$NAME"'""")
    words = shlex.split(line)
    if not words or re.match(r"\w+=|$", words[0]) or re.search("[();<>|&]", _QUOTED.sub("", text)):
        raise ValueError("expected a program and its arguments; for a shell's syntax, write sh -c '...'")
    return text


def metric(text: str) -> str:
    try:
        has_group = re.compile(text).groups > 0
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"expected time, memory or a regular expression: {error}") from None
    if not (has_group or text in ("time", "memory")) or len(text) > 1000:
        raise ValueError(r"expected time, memory, or a pattern with a group around the number, as in 'took (\S+) ms'")
    return text


def pattern(text: str) -> str:
    try:
        is_too_wide = re.search(text, "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"expected a regular expression: {error}") from None
    if is_too_wide or len(text) > 1000 or not text.isprintable():
        raise ValueError("expected a pattern of at most 1,000 characters, which does not match an empty output")
    return text


def requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        parsed = Requirement(text.strip())
    except InvalidRequirement:
        raise ValueError("expected one requirement, such as numpy<2; your own files go by --file") from None
    if parsed.name.lower() == "torch":
        raise ValueError("torch is never replaced; --torch, --good and --bad say which to use")
    if parsed.name.endswith((".whl", ".txt", ".gz", ".py")) or not re.match(r"(git\+)?https?://|\Z", parsed.url or ""):
        raise ValueError("expected a package of an index or an address; your own files go by --file")
    if without_credentials(text) != text or not text.isprintable():
        raise ValueError("its login would be stored; put that in PIP_INDEX_URL or ~/.netrc")
    return str(parsed)


def commit_or_torch(text: str) -> str:
    """Check an end of a bisection: a commit, or what --torch takes."""
    is_path_or_image = re.match(r"[/.~]|[^:]*/[^:#]*\Z|[\w./-]+(:\w|@sha256:)[\w./:@+-]*\Z|.*\.whl\Z", text.strip())
    return location(text) if is_path_or_image else revision(text)


def shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,3})/([0-9]{1,3})", text.strip())
    if not (match and 1 <= int(match[1]) <= int(match[2]) <= 256):
        raise ValueError("expected I/N, such as 1/4, with I from 1 to N and N at most 256")
    return int(match[1]), int(match[2])


def show_shard(value: tuple[int, int]) -> str:
    return f"{value[0]}/{value[1]}"


def shard_count(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,3}", text.strip()) and 1 <= int(text) <= 256):
        raise ValueError("expected a number from 1 to 256")
    return int(text)


def keyword(text: str) -> str:
    """Check the syntax of a -k expression, since pytest would report a malformed one as a failure of the tests."""
    if not text.strip() or len(text) > 50_000 or not text.isprintable():
        raise ValueError("expected a pytest expression on one line, of at most 50,000 characters")
    depth, wants_word = 0, True
    for token in re.findall(rf"{_KEYWORD_LETTER}+|\S", text):
        is_word = token not in ("not", "and", "or") and re.match(_KEYWORD_LETTER, token)
        kind = "word" if is_word else token
        depth += (kind == "(") - (kind == ")")
        if depth < 0 or kind not in (("(", "not", "word") if wants_word else (")", "and", "or")):
            raise ValueError(f"expected words joined by and, or, not and brackets, but found '{token}'")
        wants_word = kind not in ("word", ")")
    if depth or wants_word:
        raise ValueError("expected words joined by and, or, not and brackets, but it ends early")
    return text


def memory(text: str) -> int:
    size = parse_size(text)
    if size < 2**23:
        raise ValueError("expected at least 8m; give a unit, as in 64g")
    return size


def age(text: str) -> int:
    """Parse an age for gc. It needs a unit, as someone who types 14 means days, and seconds would remove everything."""
    return parse_duration(matching(r"[0-9.]+ *[smhdSMHD]", "an age with its unit, such as 14d or 12h")(text))


def disk_size(text: str) -> int:
    """Parse a size for gc. It needs a unit, as someone who types 200 does not mean bytes."""
    return parse_size(matching(r"[0-9.]+ *[A-Za-z]+", "a size with its unit, such as 200g")(text))


def location(text: str) -> str:
    """Check a URL or a path. It need not exist."""
    text = matching(r"[^-\x00-\x1f][^\x00-\x1f]{0,4000}", "a URL or a path")(text)
    if "://" in text:
        urlsplit(text)  # Its ValueError says what is wrong.
    elif any(len(os.fsencode(part)) > 255 for part in re.split(r"[/\\]", text)):
        raise ValueError("a name in it is too long")
    return text


def own_repository(text: str) -> str:
    name = matching(r"[A-Za-z0-9][A-Za-z0-9_-]*/(?!\.\.?$)[A-Za-z0-9_.-]+", "OWNER/REPO, such as team/ci")(text)
    if name.lower().removesuffix(".git") == "pytorch/pytorch":
        raise ValueError("expected a repository of your own; for upstream, the report has a draft to send by hand")
    return name


def registry(text: str) -> str:
    from torchrepro.model.fields import REPOSITORY_PATTERN

    expected = "a repository without a tag, such as quay.io/team/pytorch, or none"
    return matching(f"none|{REPOSITORY_PATTERN}", expected)(text)


name = matching(r"[\w][\w.-]*", "a name")
python = matching(r"3\.(8|9|[1-9][0-9])", "a version of Python from 3.8 on, such as 3.12")
image = matching(r"[A-Za-z0-9][\w./:@+-]{0,500}|@sha256:[0-9a-f]{64}", "an image name or id")
cell = matching(r"[\w.*-]+", "a cell's name or a part of it")
email = matching(EMAIL_PATTERN, "an e-mail address")
webhook = matching(r"(https?://\S+)?", "an https:// URL, or no value; put RUN before this option")
gpu = matching(r"[0-9]{1,3}|GPU-[0-9a-fA-F-]+", "GPU numbers such as 0,1")
host = matching(
    r"(ssh://)?([\w][\w.-]*@){0,2}[\w\[][\w.:%\[\]-]{0,250}", "a name that ssh knows, such as gpubox or me@gpubox"
)
