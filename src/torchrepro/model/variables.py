"""Environment variables as NAME=value, and the one rule for which of their values may be stored.

Records, reports and images get published, so a value is stored only when it is known to be harmless:

- a switch, such as `1` or `false`
- up to three characters, a short number, an absolute path, or a word such as a dtype or a device
- any setting of PyTorch, its libraries or its build tools, unless its name speaks of keys or logins

The last two exclude whatever looks like a secret: a name with a word such as TOKEN, a value that holds such a name, a
URL with a login or a query, and a long random-looking value.

Any other value is replaced, as it enters a config or a step, by a placeholder that says where to get it, such as `<not
stored: env #a3f>`. So no record, label or key can hold it. A replay takes it from today's config or --env.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchrepro.util.digest import digest_of
from torchrepro.util.masking import tokens_in
from torchrepro.util.text import without_credentials, without_logins

OPTION = "--env"

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_WORD = r"""(?:[^\s'"\\;&|<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+"""
_LEADING = re.compile(rf"\s*(?:env\s+)?(({_NAME})={_WORD})\s+", re.DOTALL)
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWD|PASS|PW|PAT|CREDENTIALS?|WEBHOOK|COOKIE)(_|$)|PASSWORD|PASSPHRASE"
    r"|(_|API)KEY$|_(PWD|PIN|OTP|AUTH|LOGIN|LICEN[CS]E)$|(TOKEN|SECRET|(?<!BY)PASS)$",
    re.IGNORECASE,
)
# A variable, a definition, an option or a header within other text. A $NAME or a call only leads to a secret.
_LABELLED = re.compile(
    r"(?:(?<![\w-])(?:-D)?([A-Z][A-Z0-9_]*)(?::[A-Z]+)?="
    r"|--(?:(?:\w+-)*(?:password|secret|api-key)|(?:(?:hf|auth|access|api)-)?token)[= ]|\bBearer )"
    r"""['"]?([^\s'"$\\;,(\[-][^\s'";,(\[]*+)(?![(\[])"""
)
_SETTING = re.compile(r"""([A-Za-z][\w-]*)(?:=|['"] *: *)['"]?([^\s'"$\\;,(\[{-][^\s'";,}]*)""")
_BARE_LOGIN = re.compile(r"[\w.%+-]+:([^/\s]+)@[\w.-]+(?:/\S*)?")
_SWITCH = re.compile("|0|1|true|false|on|off|yes|no", re.IGNORECASE)
_HARMLESS_VALUE = re.compile(
    r".{1,3}|-?\d{1,5}(\.\d{1,3}){0,3}|\d(\.\d+)?e-?\d+|(/[\w.+-]+)+/?"
    r"|(torch\.)?(b?float|u?int|complex|[bft][fp])\d{1,3}|(cpu|cuda|xpu|mps|meta)(:\d+)?|eager|inductor|gloo|nccl"
    r"|debug|info|warn|warning|error|auto|all|none|default",
    re.IGNORECASE,
)
# The settings of PyTorch, and of the libraries and tools that it is built and tested with.
_HARMLESS_NAME = re.compile(
    r"(PYTORCH|TORCH|PYTHON).*|.*_VERSION|(C|CXX|CPP|LD|NVCC_?)FLAGS|CC|CXX|LANG|TZ|BACKEND"
    r"|BUILD_(ENVIRONMENT|TYPE)|TEST_(CONFIG|REPORT_SOURCE_OVERRIDE)"  # Anyone's variables may start with these words.
    r"|(CMAKE|PYTEST|VC|ATEN|C10|CAFFE2|INDUCTOR|TRITON|CUDA|CUBLAS|CUDNN|NCCL|RCCL|GLOO|AMD|HIP|HSA|ROCM"
    r"|MIOPEN|OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|ASAN|UBSAN|LD|LC)_.*"
)
# Anyone can name a variable TORCH_X. With one of these words in it, the name does not show that its value is harmless.
_ACCESS_WORD = re.compile(
    r"(^|_)((API|ACCESS)?KEYS?|O?AUTH(ORIZATION)?|CRED\w*|LOGIN|LICEN[CS]E|ACCESS|BEARER|JWT|SIGNATURE|PWD|OTP)(_|\d|$)"
    r"|TOKEN|SECRET",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<not stored: (\S+?)(?: #([0-9a-f]{3}))?>")
_RESERVED = re.compile("PATH|CONDA_PREFIX|PYTHONHOME|TORCHREPRO_.*")
_MAX_VALUE = 10_000


class Placeholder(NamedTuple):
    """What a record or a label holds in place of a value that is not stored."""

    place: str  # --env, or a key of the config.
    check: str  # Twelve bits of the value: enough to notice a change, and too few to confirm a guess.

    @classmethod
    def of(cls, place: str, name: str, value: str) -> "Placeholder":
        """Make a value's placeholder. Tokens and logins differ by user, so they do not affect the check."""
        return cls(place, "" if has_secret_name(name) else digest_of(name, without_logins(value))[:3])

    @classmethod
    def read(cls, text: str) -> "Placeholder | None":
        """Parse a placeholder, or return None for any other text."""
        found = _PLACEHOLDER.fullmatch(text)
        return cls(found[1], found[2] or "") if found else None

    def fits(self, name: str, value: str) -> bool:
        """Tell whether this is that value's placeholder."""
        return self == self.of(self.place, name, value)

    def __str__(self) -> str:
        return f"<not stored: {self.place} #{self.check}>" if self.check else f"<not stored: {self.place}>"


def has_secret_name(name: str) -> bool:
    return bool(_SECRET.search(name))


def secrets_in(text: str) -> list[str]:
    """Find what the text itself calls a secret, as in `-DAPI_KEY=x`, `--token x` or `me:x@host`."""
    labelled = [value for name, value in _LABELLED.findall(text) if not name or has_secret_name(name)]
    login = _BARE_LOGIN.fullmatch(text)
    return [value for value in labelled if not _SWITCH.fullmatch(value)] + ([login[1]] if login else [])


def secret_settings_in(text: str) -> list[str]:
    """Find the values of settings with a secret's name in any case, as in `api_key=x` or `{"token": "x"}`.

    This suits a config's commands. In a user's own Python, such a name is more often a keyword argument.
    """
    named = [value for name, value in _SETTING.findall(text) if has_secret_name(name.replace("-", "_"))]
    return [value for value in named if not _HARMLESS_VALUE.fullmatch(value) and not _SWITCH.fullmatch(value)]


def is_declared_secret(name: str, value: str) -> bool:
    """Tell whether a variable says that it is secret: by its name, a name within it, or a URL's login."""
    is_named = has_secret_name(name) and not _SWITCH.fullmatch(value)
    return is_named or bool(secrets_in(value)) or without_credentials(value) != value


def is_secret(name: str, value: str) -> bool:
    """Tell whether a variable is declared secret or holds a token. A value can be neither this nor harmless."""
    return is_declared_secret(name, value) or bool(tokens_in(value))


def is_harmless(name: str, value: str) -> bool:
    """Tell whether a value may be stored."""
    is_setting = _HARMLESS_NAME.fullmatch(name) and not _ACCESS_WORD.search(name)
    is_known = is_setting or _SWITCH.fullmatch(value) or _HARMLESS_VALUE.fullmatch(value)
    return bool(is_known) and not is_secret(name, value)


def as_stored(place: str, name: str, value: str) -> str:
    """Return the value if it is harmless, and else its placeholder."""
    return value if is_harmless(name, value) else str(Placeholder.of(place, name, value))


def needs_masking(name: str, value: str) -> bool:
    """Tell whether a value that is not stored must also be masked in logs.

    Masking a short word, such as `fast`, would blot out the log and protect nothing.
    """
    return is_secret(name, value) or not re.fullmatch("[A-Za-z]{0,7}", value)


def parse_variable(text: str) -> str:
    """Check a value of --env. A name alone is read from our environment, so no command line holds it."""
    name, equals, value = text.partition("=")
    value = value if equals else os.environ.get(name, "")
    if not (re.fullmatch(_NAME, name) and (equals or not is_harmless(name, value))):
        raise ValueError("expected NAME=VALUE. A name alone is only for a secret that is set in your environment")
    if _RESERVED.fullmatch(name):
        raise ValueError(
            f"{name} cannot be set, since torchrepro needs it to find the image's Python or end its processes"
        )
    if len(text) > _MAX_VALUE or re.search("[\0\ud800-\udfff]", value):
        raise ValueError(f"expected a value in UTF-8, of at most {_MAX_VALUE:,} characters")
    return f"{name}={value}"


def split_variables(line: str) -> tuple[list[str], str]:
    """Split a shell line into its leading NAME=value words, and the rest as it was written."""
    variables: list[str] = []
    rest = line
    while leading := _LEADING.match(rest):
        if _RESERVED.fullmatch(leading[2]) and line.split()[0] == "env":  # That program can set what we cannot.
            return variables, f"env {rest[leading.start(1) :]}"
        variables.append(parse_variable(shlex.split(leading[1])[0]))
        rest = rest[leading.end() :]
    return variables, rest


def by_name(variables: Iterable[str]) -> dict[str, str]:
    """Index NAME=value words by name. The last of each name wins."""
    return {variable.partition("=")[0]: variable for variable in variables}


def values_of(variables: Iterable[str]) -> dict[str, str]:
    """Turn NAME=value words into a dict."""
    return {name: value for name, _, value in (one.partition("=") for one in variables)}


def as_shown(variable: str) -> str:
    """Return a variable as command lines and lists show it: only its name, unless its value is harmless."""
    name, equals, value = variable.partition("=")
    return variable if equals and is_harmless(name, value) else name


def plain_variables(variables: Iterable[str]) -> dict[str, str]:
    """Return the variables of --env as a step holds them, with placeholders where they are needed."""
    return {name: as_stored(OPTION, name, value) for name, value in values_of(variables).items()}


def shell_prefix(env: Mapping[str, str]) -> list[str]:
    """Write the words that set these variables before a shell command.

    A value that is not stored becomes "$NAME", for the reader to supply. A token is left out.
    """
    return [
        f'{name}="${name}"' if Placeholder.read(value) else f"{name}={shlex.quote(value)}"
        for name, value in env.items()
        if not (Placeholder.read(value) and has_secret_name(name))
    ]


def secret_variables(variables: Iterable[str]) -> dict[str, str]:
    """Pick out the variables that are secrets."""
    return {name: value for name, value in values_of(variables).items() if is_secret(name, value)}
