"""Parse the names of a commit: git's own, and those by which people name a version of PyTorch."""

import re
from typing import NamedTuple
from urllib.parse import unquote

GIT_NAME = r"\w[\w./+~^-]{0,250}"
FORMS = "a commit, tag or branch, a version such as 2.6.0, a night such as 2026-08-21, '#1300', or a link to one"
_MAX_LENGTH = 1000

_VERSION = r"v?(?P<version>\d{1,3}\.\d{1,3}(\.\d{1,3})?)"
_LOCAL = r"(\+(?P<local>[\w.]+))?"
_COMMIT = r"(?P<commit>[0-9a-f]{4,40})"
_PULL = r"(?P<pull>[1-9]\d{0,8})"
_REPOSITORY = r"(?P<repository>[\w.-]+/[\w.-]+)"
_SITE = r"(https?://[^/\s]+|(www\.)?github\.com|hud\.pytorch\.org)"
_REST = r"([/?#]\S*)?"
# What people paste around a version. The group is the version.
_WRAPPINGS = (
    r"(?:\S*[/\\])?torch-([^-\s]+)-\S+\.whl(?:[?#]\S*)?",
    r"(?:\[\w+\] +)?(?:py)?torch(?:\[[\w,-]*\])?(?: *={1,3} *|-| +)(\S+)",  # pip, conda and collect_env's lists.
    r"(?:(?:py)?torch version|torch\.__version__|version) *[:=]? *(\S+)",
)
# The first that fits is taken. Each group is a field of `Revision`.
_SPELLINGS = (
    r"(?P<night>20\d\d-\d\d-\d\d|20\d{6})",
    # A build from source. NVIDIA's containers leave out the word git.
    rf"{_VERSION}[\w.]*\+((?P<local>[\w.]+)\.)?git\.?{_COMMIT}(\.[\w.]+)?",
    rf"{_VERSION}a0\+(?P<commit>[0-9a-f]{{7,40}})(\.[\w.]+)?",
    rf"{_VERSION}\.dev(?P<night>\d{{8}}){_LOCAL}",
    rf"{_VERSION}(?P<unreleased>a0){_LOCAL}",
    rf"{_VERSION}([-.]?rc(?P<candidate>\d{{1,3}}))?(\.post\d+)?{_LOCAL}",
    rf"({_REPOSITORY}#|#|pr ?#?|pull/){_PULL}",
    rf"\(#{_PULL}\)",
    rf"{_SITE}/{_REPOSITORY}/(pull/\d+/(commits|changes)|commits?|tree)/{_COMMIT}(\.patch|\.diff)?{_REST}",
    rf"{_SITE}/commit/({_REPOSITORY}/)?{_COMMIT}{_REST}",
    rf"{_SITE}/pr/({_REPOSITORY}/)?{_PULL}{_REST}",
    rf"{_SITE}/(?P<repository>([\w.-]+/)?[\w.-]+)/pull/{_PULL}(\.patch|\.diff)?{_REST}",
    rf"{_SITE}/{_REPOSITORY}/(releases/tag|tree)/{_VERSION}(-rc(?P<candidate>\d{{1,3}}))?/?",
)


class Revision(NamedTuple):
    """The parts of a name that git does not know. A part that the name lacks is empty."""

    version: str = ""  # 2.6 or 2.6.0
    candidate: str = ""  # The 1 of rc1.
    unreleased: str = ""  # The a0 of a version that is still being made.
    night: str = ""  # A date, with or without its dashes.
    commit: str = ""  # A prefix.
    pull: str = ""  # A pull request's number.
    repository: str = ""  # owner/name
    local: str = ""  # What follows the +, such as cu130.

    @property
    def full_version(self) -> str:
        """The version with three numbers. As for pip, 2.6 is 2.6.0."""
        return f"{self.version}.0" if self.version.count(".") == 1 else self.version

    @property
    def release(self) -> str:
        """The tag of the release or release candidate, or an empty string if it is neither."""
        if not self.version or self.night or self.commit or self.unreleased:
            return ""
        return f"v{self.full_version}" + (f"-rc{self.candidate}" if self.candidate else "")


def split_ancestry(name: str) -> tuple[str, str]:
    """Split a name from its steps back in history: `v2.6.0~3^` is `v2.6.0` and `~3^`."""
    found = re.search(r"([~^]\d*)*\Z", name)
    assert found
    return name[: found.start()], found[0]


def parse_revision(name: str) -> Revision | None:
    """Parse a version, night, pull request or link, as people paste it. Return None for any other name."""
    text = unquote(split_ancestry(name)[0]).lower()
    for pattern in _WRAPPINGS:
        if found := re.fullmatch(pattern, text):
            text = found[1]
            break
    text = text.strip("'\"`")
    for pattern in _SPELLINGS:
        if found := re.fullmatch(pattern, text, re.ASCII):
            return Revision(**found.groupdict(""))
    return None


def is_revision(text: str) -> bool:
    return bool(re.fullmatch(GIT_NAME, text) or (len(text) <= _MAX_LENGTH and parse_revision(text)))


def revision(text: str) -> str:
    """Check a COMMIT option. It is kept as typed, since a tag or branch of that very name comes first."""
    if not (text.strip().isprintable() and is_revision(text.strip())):
        raise ValueError(f"expected {FORMS}")
    return text.strip()
