"""Make text safe to show and to store: without control characters, and without the credentials in URLs."""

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
    """Remove colours and control characters, apart from newline and tab."""
    return _CONTROL.sub("", without_colours(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(text: str, limit: int = 200) -> str:
    return shorten(printable(text.strip().partition("\n")[0]), limit)


def without_credentials(text: str) -> str:
    """Remove from each URL its login, and its query, which may be a signature. Use it on all we store or print."""
    return _QUERY.sub(r"\1", without_logins(text))


def without_logins(text: str) -> str:
    """Remove `user:password@` from each URL in the text."""
    return _LOGIN.sub("", text)


def credentials_in(text: str) -> list[str]:
    """List what `without_credentials` would remove, and the parts of that which a program may print alone."""
    logins = [found[1] or found[2] for found in _LOGIN.finditer(text)]
    queries = [found[2] for found in _QUERY.finditer(without_logins(text))]
    values = [field.partition("=")[2] for query in queries for field in query.split("&")]
    passwords = [login.partition(":")[2] for login in logins]
    return [*logins, *passwords, *queries, *(value for value in values if len(value) >= 8)]


def without_proxies(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in PROXY_VARIABLES}


def login_of(address: str) -> str:
    """Return the `user:password` of an address, or an empty string. A proxy's address may lack the scheme."""
    return address.split("://", 1)[-1].rpartition("@")[0]
