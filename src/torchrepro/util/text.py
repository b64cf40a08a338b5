"""Make text safe to show: other people's for a terminal, and our own users' addresses for a record."""

import re

EMAIL_PATTERN = r"[A-Za-z0-9_+'-]+(?:\.[A-Za-z0-9_+'-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
PROXY_VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES))
_ESCAPE_SEQUENCE = re.compile(r"(?:\x1b|#x1B)\[[0-9;?]*[ -/]*[@-~]")  # The second is how pytest puts it in XML.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# A password may hold @. A proxy's address may lack the scheme, and then only its port tells it from other text.
_LOGIN = re.compile(r"(?<=://)([^/\s\"<>]+)@|(?<![^\s='\"])([\w.%+-]+:[^/\s\"<>]+)@(?=[\w.-]+:\d{1,5}\b)")
_QUERY = re.compile(r"""(://[^\s?'"<>]*)\?([^\s'"<>\\]*[^\s'"<>\\.,:;)`])""")


def without_colours(text: str) -> str:
    """Remove a terminal's escape sequences."""
    return _ESCAPE_SEQUENCE.sub("", text)


def printable(text: str) -> str:
    """Without colours and control characters, apart from newline and tab."""
    return _CONTROL.sub("", without_colours(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(text: str, limit: int = 200) -> str:
    return shorten(printable(text.strip().partition("\n")[0]), limit)


def without_credentials(text: str) -> str:
    """Each URL in it loses its login, and its query, which may be a signature. For all that we store or print."""
    return _QUERY.sub(r"\1", without_logins(text))


def without_logins(text: str) -> str:
    return _LOGIN.sub("", text)


def credentials_in(text: str) -> list[str]:
    """What `without_credentials` drops, and the parts of that which a program may print alone."""
    logins = [found[1] or found[2] for found in _LOGIN.finditer(text)]
    queries = [found[2] for found in _QUERY.finditer(without_logins(text))]
    values = [field.partition("=")[2] for query in queries for field in query.split("&")]
    return [*logins, *(login.partition(":")[2] for login in logins), *queries, *(x for x in values if len(x) >= 8)]


def without_proxies(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in PROXY_VARIABLES}


def login_of(address: str) -> str:
    """Empty if it has none. A proxy's address may lack the scheme."""
    return address.split("://", 1)[-1].rpartition("@")[0]
