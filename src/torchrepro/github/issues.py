"""List, read and write the issues of one repository."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from torchrepro.github.client import GitHub, NoToken, Refused, api_url
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import Web

_FIXES = {
    403: "Give the token write access to issues: in a workflow, `permissions: issues: write`.",
    410: "Turn on issues in the repository's settings.",
}


class _Author(msgspec.Struct):
    type: str = ""


class Issue(msgspec.Struct):
    number: int
    state: str
    html_url: str = ""
    body: str | None = None
    user: _Author | None = None
    author_association: str = ""
    pull_request: dict[str, object] | None = None

    @property
    def is_from_inside(self) -> bool:
        """Whether a bot or a member opened it. Anyone else could imitate our text in a public repository."""
        is_bot = self.user is not None and self.user.type == "Bot"
        return is_bot or self.author_association in ("OWNER", "MEMBER", "COLLABORATOR")


class IssueClient:
    def __init__(self, web: Web, repository: str, config_dir: Path | None) -> None:
        try:
            self._github = GitHub(web, api_url(config_dir))
        except NoToken:
            raise UsageError("--file-issues needs a token.", "Set GITHUB_TOKEN to one that may write issues.") from None
        self._path = f"/repos/{repository}/issues"

    def issues(self, **query: str) -> Iterator[Issue]:
        """Yield the issues that match, without pull requests. The oldest come first, so a new one shifts no page."""
        with _explaining_refusals():
            for page in self._github.pages(self._path, list[Issue], query | {"sort": "created", "direction": "asc"}):
                yield from (issue for issue in page if issue.pull_request is None)

    def read(self, number: int) -> Issue:
        with _explaining_refusals():
            return self._github.get(f"{self._path}/{number}", Issue)

    def write(self, number: int | None, **fields: object) -> Issue:
        """Change the issue with this number, or open a new one if there is no number."""
        method, path = ("PATCH", f"{self._path}/{number}") if number else ("POST", self._path)
        with _explaining_refusals():
            return self._github.write(method, path, fields, Issue)


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        raise InfraError(refused.cause, _FIXES.get(refused.status, refused.fix)) from None
