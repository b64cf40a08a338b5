"""Parse the ways in which people name a test for --test, and rank how well a name fits a test's id."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from torchrepro.model.testid import EXTERNAL, TestId, case_id, file_of, is_case, join_id, parse_test_id
from torchrepro.model.variables import split_variables
from torchrepro.util.errors import UsageError
from torchrepro.util.text import printable

DEVICES = ("cpu", "cuda", "xpu", "mps", "meta", "xla", "hpu", "lazy")
_MAX_TEXT = 10_000
_MAX_LISTED = 20
_EXPECTED = "expected a test such as test/test_nn.py::Class::test_name, Class.test_name, or the line that runs it"
_ONE_TEST = "it names more than one test; give --test once for each"

_DTYPES = r"(?:_(?:b?float\d\w*|u?int\d+|complex\d+|q\w*int\w+|bool|\*))*"
# What a log, pytest, PyTorch or a shell puts before a command.
_MARGIN = re.compile(
    r"(?:\d{4}-\S+Z(?: +|$))?(?:\[rank\d+\]: *)?(?:[E|](?: +|$))?(?:To execute this test, .*? dir: *)?"
    r"(?:\([\w.-]+\) )?(?:[^\s=]*[$#%>❯] +)?(?:cd \S+ *(?:&&|;) *)?"  # noqa: RUF001
)
_EXPORT = re.compile(r"export (.*?)(?: *(?:&&|;) *|$)")
_MODES = {"--dynamo": "PYTORCH_TEST_WITH_DYNAMO=1", "--inductor": "PYTORCH_TEST_WITH_INDUCTOR=1"}  # run_test.py's.
_LABEL = re.compile(
    r"(?:\[gw\d+\] +)?(?:\[ *\d+%\] +)?"
    r"(?:(?:FAILED CONSISTENTLY|TIMED OUT|FAILED|FAIL|ERROR|RERUN|PASSED|SKIPPED|DISABLED|UNSTABLE)"
    r"(?: \[[\d.]+s\])?:? +)?"
)
# What pytest prints after an id. A parameter in brackets may hold anything.
_AFTER_ID = re.compile(r"([^\[]*?(?:\[.*?\])?) +(?:- |<- |\.\.\. |(?:PASSED|FAILED|ERROR|SKIPPED|RERUN|XFAIL)\b).*")
_UNITTEST = re.compile(r"(test\S*) \(([\w.]+)\S*\)(?: .*)?")
_PATH = re.compile(r"""^.*?\.py(?=::|$)""")
# pytest collects from any kind of file, in any folder. Those of PyTorch are under test/, and have plainer paths.
_OF_A_SUITE = re.compile(r"(?!test/)\w[\w.+-]*/[\w./+-]+::.+")
_WINDOWS_PATH = re.compile(r"""[^\s"']*\\[^\s"':]*\.(?:py|exe)\b""")
_PROGRAM = re.compile(r"(?:.*/)?(?:python[\d.]*|py|pytest|py\.test|run_test\.py)(?:\.exe)?")
_WITH_CLASS = re.compile(r"(?:([\w.]+?)\.)??(_*[A-Z]\w*)(?:(?:\.|::)(test\S*))?")
_WITHOUT_CLASS = re.compile(r"(?:([\w.]+)\.)?(test\w*(?:\[\S*\])?)")
# The HUD's pages about one failure or one test, under either of its addresses.
_HUD_LINK = re.compile(r"(?:hud\.pytorch\.org|torch-ci\.com)/(.*)")
_FLAGS_WITH_VALUES = ("-m", "-p", "-W", "-X", "-n", "-o", "-c", "--deselect", "--ignore", "--rootdir", "--exclude")


class Fit(IntEnum):
    """How closely a name fits a test, the best first."""

    SAME = 0  # Apart from the device, the dtype and pytest's parameters.
    LONGER = 1  # The test's name starts with it.
    INSIDE = 2  # The test's name holds it.
    NONE = 3


class NamedTest(NamedTuple):
    """A test as the user named it: by its id, or by parts of its name."""

    id: str = ""  # If it can be read as one. A bare `test_a` can, and has terms too.
    file: str = ""
    terms: tuple[str, ...] = ()  # The class, the function, or both.
    is_keyword: bool = False  # From -k, so a part of a name will do.
    module: str = ""  # A file that decides between tests of one name.

    def fit(self, test_id: str) -> Fit:
        test = TestId.parse(test_id)
        if not (test.case and self.terms) or self.file not in ("", test.file):
            return Fit.NONE
        return max(_fit(term, test) for term in self.terms)

    def best_among(self, ids: Iterable[str]) -> tuple[Fit, list[str]]:
        """Return the closest fit among the ids, and every id that has it."""
        fits = {test_id: fit for test_id in ids if (fit := self.fit(test_id)) != Fit.NONE}
        closest = min(fits.values(), default=Fit.NONE)
        best = sorted(test_id for test_id, fit in fits.items() if fit == closest)
        return closest, [test_id for test_id in best if file_of(test_id) == self.module] or best

    @property
    def loosened(self) -> "NamedTest":
        """Read the id as a name, so that it also fits a test that has a device's suffix."""
        test = TestId.parse(self.id)
        return NamedTest(file=test.file, terms=test.parts)

    def accepts(self, fit: Fit) -> bool:
        return fit == Fit.SAME or (self.is_keyword and fit != Fit.NONE)

    def only(self, text: str, fit: Fit, ids: Sequence[str], where: str) -> str:
        """Return the one test that is meant, or raise an error that lists the candidates."""
        if len(ids) == 1 and self.accepts(fit) and not ids[0].endswith("_*"):
            return ids[0]
        more = [f"and {len(ids) - _MAX_LISTED:,} more"] if len(ids) > _MAX_LISTED else []
        listed = "".join(f"\n  {line}" for line in (*ids[:_MAX_LISTED], *more))
        if not self.accepts(fit):
            nearest = f" These come nearest:{listed}" if ids else ""
            raise UsageError(f"'{text}' names no test {where}.{nearest}", "Give --test the id, as FILE::CLASS::NAME.")
        star = " In place of * comes what the test's decorators add, such as a dtype." if "_*" in listed else ""
        raise UsageError(
            f"'{text}' matches several tests {where}:{listed}", f"Give --test the one that you mean.{star}"
        )


def is_for_a_device(test_id: str) -> bool:
    """Tell whether PyTorch made this test for one device, as TestFooCUDA::test_bar_cuda."""
    test = TestId.parse(test_id)
    return any(test.owner.endswith(device.upper()) and f"_{device}" in test.function for device in DEVICES)


def _fit(term: str, test: TestId) -> Fit:
    innermost, function = test.classes[-1] if test.classes else "", test.function
    device = next((device for device in DEVICES if innermost.endswith(device.upper())), "")
    if term in (innermost, innermost.removesuffix(device.upper()), function, test.name):
        return Fit.SAME
    if function.startswith(f"{term}_"):
        suffix = f"{f'(?:_{device})?' if device else ''}{_DTYPES}"
        return Fit.SAME if re.fullmatch(suffix, function.removeprefix(term)) else Fit.LONGER
    return Fit.INSIDE if term.lower() in test.case.lower() else Fit.NONE


def parse_pasted_test(text: str) -> str:
    """Reduce what was pasted for --test to its leading variables, and then its id or its name."""
    if text.startswith(EXTERNAL):
        return parse_test_id(text)
    if len(text) > _MAX_TEXT:
        raise ValueError(f"{_EXPECTED}, in at most {_MAX_TEXT:,} characters")
    if link := _HUD_LINK.search(text):
        text = _in_link(link[1].strip())
    lines = [line.strip() for line in re.sub(r"\s\\\r?\n", " ", printable(text)).splitlines()]
    variables, lines = _exported(line for line in lines if not re.fullmatch(r"```\w*", line))
    if len(lines) > 1:  # PyTorch prints its line between two sentences.
        lines = [line for line in lines if re.search(r"\.py\b", line)]
    if len(lines) != 1:
        raise ValueError(_ONE_TEST if lines else _EXPECTED)
    leading, line = split_variables(lines[0])
    variables += leading + [_MODES[word] for word in line.split() if word in _MODES and "run_test.py" in line]
    name = read_name(line)
    words = [f"{key}={shlex.quote(value)}" for key, _, value in (variable.partition("=") for variable in variables)]
    return " ".join([*words, line if name.terms else name.id])


def _in_link(address: str) -> str:
    """Return the words with which a page of the HUD names a test. They come from a log, so they may be any."""
    captures = unquote(address.partition("failureCaptures=")[2])
    if captures.startswith("["):
        try:  # The list shows where it ends, even if a browser has decoded an & inside it.
            names = list(map(str, json.JSONDecoder().raw_decode(captures)[0]))
        except (ValueError, RecursionError):
            raise ValueError("its failureCaptures cannot be read; put the whole link in single quotes") from None
        # A failure under unittest is captured as its function and its class.
        is_pair = len(names) == 2 and _UNITTEST.fullmatch(pair := f"{names[0]} ({names[1]})") and not is_case(names[0])
        return pair if is_pair else "\n".join(names)
    path, _, query = address.rstrip(")>`").partition("?")
    fields = dict(parse_qsl(query))
    if "suite" in fields and "name" in fields:  # The page of a flaky test.
        return f"{fields['name']} ({fields['suite']})"
    if name := fields.get("failureCaptures") or unquote(path.partition("failure/")[2]):
        return name
    raise ValueError("that link names no test; put the whole link in quotes, or give the test's id")


def _exported(lines: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split lines into the variables that they export or set alone, and the commands that remain."""
    variables, others = [], []
    for whole in lines:
        line = _without_start(_MARGIN, whole.strip("`").strip())
        while export := _EXPORT.match(line):
            own, rest = split_variables(f"{export[1]} ")
            if rest:
                raise ValueError("its `export` cannot be read; give the variable with --env")
            variables += own
            line = _without_start(_MARGIN, line[export.end() :])
        own, rest = split_variables(f"{line} ")
        if rest.strip():
            others.append(line)
        else:
            variables += own
    return variables, others


def _without_start(pattern: re.Pattern[str], line: str) -> str:
    start = pattern.match(line)
    return line[start.end() :] if start else line


def read_name(line: str) -> NamedTest:
    """Parse an id, a dotted name, a line of a test runner's output, or a command that runs one test."""
    if line.startswith(EXTERNAL):
        return NamedTest(line)
    with suppress(ValueError):
        if re.match(r"python3? (?!\S*/test/)", line):
            return NamedTest(parse_test_id(line))
    line = _without_start(_LABEL, line).strip("`")
    if line[:1] in "'\"" and line[:1] == line[-1:]:
        line = line[1:-1]
    if unittest := _UNITTEST.fullmatch(line):
        function = unittest[1]
        return _dotted(f"{unittest[2].removesuffix('.' + function)}.{function}")
    first = line.partition(" ")[0]
    if is_case(first) and (trimmed := _AFTER_ID.fullmatch(line)):
        line = trimmed[1]
    if is_case(first) or first == line:
        return _word(line)
    return _command(line)


def _word(word: str) -> NamedTest:
    """Parse one word: an id, a path, or a name with no file."""
    path = _PATH.match(word)
    as_id, dotted = "", NamedTest()
    with suppress(ValueError):
        as_id = parse_test_id(_in_checkout(path[0]) + word[path.end() :] if path else word)
    with suppress(ValueError):
        dotted = dotted if path else _dotted(word)
    if as_id or dotted.terms:
        return dotted._replace(id=as_id)
    if _OF_A_SUITE.fullmatch(word):
        return NamedTest(parse_test_id(EXTERNAL + word))
    raise ValueError(_EXPECTED)


def _in_checkout(path: str) -> str:
    """Make a test file's path relative to PyTorch's checkout."""
    path = path.replace("\\", "/").removeprefix("./")
    if path.startswith("test/"):
        return path
    for start in ("/pytorch/test/", "/test/"):
        if start in path:
            return "test/" + path.rpartition(start)[2]
    return path.rpartition("/")[2] if re.match(r"[/~]|\.\./|\w:/", path) else path


def _dotted(text: str) -> NamedTest:
    """Parse unittest's module.Class.function, of which the start may be missing."""
    match = _WITH_CLASS.fullmatch(text) or _WITHOUT_CLASS.fullmatch(text)
    if not match:
        raise ValueError(_EXPECTED)
    module = (match[1] or "").replace(".", "/")
    return NamedTest(terms=tuple(filter(None, match.groups()[1:])), module=case_id(module) if module else "")


def _command(line: str) -> NamedTest:
    """Parse a line that runs a test file, pytest or run_test.py, or the end of such a line."""
    words = shlex.split(_WINDOWS_PATH.sub(lambda path: path[0].replace("\\", "/"), line))
    files, names, keywords = [], [], []
    for before, word in zip(["", *words], words, strict=False):
        flag, _, value = word.partition("=")
        if re.match(r"\d?[|>;&]", word):
            break
        if value and flag.isidentifier() and flag.isupper() and not before.startswith("-"):
            raise ValueError(f"it sets {flag} after its start; give that with --env")
        if before == "-k" or (word.startswith("-k") and word != "-k"):
            keywords.append(word if before == "-k" else word[2:].removeprefix("="))
        elif flag in ("--include", "--pytest-single-test") and value:
            files.append(value)
        elif word.startswith("-") or before in _FLAGS_WITH_VALUES or _PROGRAM.fullmatch(word):
            continue
        elif _PATH.match(word) or _OF_A_SUITE.fullmatch(word) or before in ("-i", "--include"):
            files.append(word)
        elif re.match(r"test|[\w.]*[A-Z]\w*(\.|$)", word) and "/" not in word:
            names.append(word)
        elif not before:
            raise ValueError(_EXPECTED)
    if files and is_case(files[-1]):  # The file may have come first on its own.
        files = [file for file in files if is_case(file) or not files[-1].startswith(file)]
    if files and not (_PATH.match(files[0]) or is_case(files[0])):  # run_test.py's -i takes file.Class.function too.
        files[0], _, rest = files[0].partition(".")
        names += [rest] if rest else []
    if max(map(len, (files, names, keywords))) > 1:
        raise ValueError(_ONE_TEST)
    test = TestId.parse(_word(files[0]).id if files else "")
    file = test.file
    name = _dotted(names[0]) if names else NamedTest(terms=test.parts)
    if keywords:
        return NamedTest(file=file, terms=(*name.terms, *_keyword_terms(keywords[0])), is_keyword=True)
    if file and (test.case or len(name.terms) in (0, 2)):
        return NamedTest(join_id(file, *name.terms))
    if not name.terms:
        raise ValueError(_EXPECTED)
    return name._replace(file=file)


def _keyword_terms(expression: str) -> list[str]:
    terms: list[str] = []
    for word in re.split(r"\s+and\s+", expression.strip()):
        if not re.fullmatch(r"[^\s()]+", word):
            raise ValueError("its -k must be a name, or names joined by `and`; give --test once for each test")
        word = word.strip("*")
        dotted = re.fullmatch(r"(?:\w+\.)*?(_*[A-Z]\w*)(?:\.|::)(.+)", word)
        terms += dotted.groups() if dotted else [word]
    return terms
