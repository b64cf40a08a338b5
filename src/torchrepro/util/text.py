"""Keep other people's text from acting on a terminal."""

import re

EMAIL_PATTERN = r"[A-Za-z0-9_+'-]+(?:\.[A-Za-z0-9_+'-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
PROXY_VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES))
_ESCAPE_SEQUENCE = re.compile(r"(?:\x1b|#x1B)\[[0-9;?]*[ -/]*[@-~]")  # The second is how pytest puts it in XML.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


def printable(text: str) -> str:
    """Without colours and control characters, apart from newline and tab."""
    return _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(text: str, limit: int = 200) -> str:
    return shorten(printable(text.strip().partition("\n")[0]), limit)


def without_credentials(text: str) -> str:
    return _URL_CREDENTIALS.sub("", text)


def without_proxies(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in PROXY_VARIABLES}


def login_of(address: str) -> str:
    """Empty if it has none. A proxy's address may lack the scheme."""
    return address.split("://", 1)[-1].rpartition("@")[0]
