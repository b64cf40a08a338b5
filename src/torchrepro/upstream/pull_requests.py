"""Find where a pull request landed, from the messages that PyTorch's merge bot and GitHub write."""

import re
from dataclasses import dataclass

from torchrepro.upstream.mirror import Mirror

_OWN_NUMBER = re.compile(r".*\(#(\d+)\)|Merge pull request #(\d+) .*")
_TRAILER = re.compile(r"^Pull[ -]Request(?:[ -]resolved)?: *https?://[^/\s]+/(\S+)/pull/(\d+)", re.I | re.M)
_REVERT = re.compile(r"(Revert|Back out)\b")


@dataclass(frozen=True)
class Mention:
    """A commit whose message has the pull request's number."""

    sha: str
    subject: str
    body: str

    def lands(self, number: str) -> bool:
        """Tell whether this commit lands that pull request.

        The last number in the subject decides, since a cherry-pick or a reland quotes the older message.
        """
        if own := _OWN_NUMBER.fullmatch(self.subject):
            return number in own.groups()
        trailers = _TRAILER.findall(self.body)
        return bool(trailers) and trailers[-1][1] == number and not _REVERT.match(self.subject)

    def reverts(self, landing: "Mention", number: str) -> bool:
        says_so = re.search(rf"^(This reverts commit {landing.sha}|Reverted \S+/pull/{number}\b)", self.body, re.M)
        return bool(says_so)

    @property
    def repository(self) -> str:
        """The repository in which its pull request was opened, if the message says."""
        repositories = [name.lower() for name, _ in _TRAILER.findall(self.body)]
        return repositories[-1] if repositories else ""


def mentions(mirror: Mirror, number: str, refs: str) -> list[Mention]:
    """List the commits that mention the number, newest first, on the branches that match the pattern `refs`."""
    tips = mirror.git("for-each-ref", "--format=%(objectname)", refs).split()
    if not tips:
        return []
    wanted = ("--extended-regexp", f"--grep=(#|/pull/){number}([^0-9]|$)")
    log = mirror.git("log", "--first-parent", "-z", "--format=%H%n%s%n%b", *wanted, *tips, "--")
    return [Mention(*f"{entry}\n\n".split("\n", 2)) for entry in log.split("\0") if entry]
