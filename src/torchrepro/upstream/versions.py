"""Find the commit that a version's name means: a night, a release, a build or a pull request.

Names are looked up in git's history, never through GitHub's API. These rules settle the unclear cases:

- git comes first: a tag, branch or prefix of that very spelling wins. So 20260821 is a commit if one begins with those
  digits, and the user is warned.
- A commit of the branch `nightly` means that night, and so the commit of main that it was cut from.
- ~N and ^ may follow any name. After a name that git knows they step as in git, so nightly~1 is the night before.
- A pull request that landed twice means its last landing. A revert is no landing, and a cherry-pick goes by its own
  number.
- A date with no nightly is an error, and so is a version whose X.Y.Z is not that of its night.
"""

import re
from dataclasses import dataclass
from datetime import date

from torchrepro.options.revision import FORMS, GIT_NAME, Revision, parse_revision, split_ancestry
from torchrepro.upstream.mirror import RELEASES, Mirror, Nightly
from torchrepro.util.errors import UsageError
from torchrepro.util.text import without_credentials

# How PyTorch's merge bot and GitHub name a pull request in a commit's message.
_OWN_NUMBER = re.compile(r".*\(#(\d+)\)|Merge pull request #(\d+) .*")
_TRAILER = re.compile(r"^Pull[ -]Request(?:[ -]resolved)?: *https?://[^/\s]+/(\S+)/pull/(\d+)", re.I | re.M)
_REVERT = re.compile(r"(Revert|Back out)\b")


@dataclass(frozen=True)
class NamedCommit:
    """The commit that a name was taken to mean, with a warning if it could mean another."""

    sha: str
    night: Nightly | None = None  # If the name is of one night. Two nights can share a commit.
    warning: str = ""


def find_version(mirror: Mirror, name: str) -> NamedCommit:
    """Resolve a name that the user gave, or raise a UsageError that says why it means no commit."""
    base, steps = split_ancestry(name)
    revision = parse_revision(name)
    if commit := _known_to_git(mirror, name):
        is_also_a_night = revision and revision.night == base and base.isdigit() and commit.startswith(base)
        warning = f"{base} is taken for a commit's prefix. Write a night with dashes." if is_also_a_night else ""
        return _at(mirror, commit, warning)
    if revision is None:
        raise UsageError(
            f"'{name}' is not a commit, tag or branch of {mirror.shown}.",
            f"Name {FORMS}. A prefix needs 4 digits or more. For a commit not on main or nightly, give all 40.",
        )
    found = _by_meaning(mirror, revision, without_credentials(base))
    return NamedCommit(_ancestor(mirror, found.sha, steps, name), warning=found.warning) if steps else found


def _at(mirror: Mirror, commit: str, warning: str = "") -> NamedCommit:
    """Name a commit, or its source if it is a nightly commit."""
    night = mirror.nightly_at(commit)
    return NamedCommit(mirror.resolve(night.source) if night else commit, night, warning)


def _known_to_git(mirror: Mirror, name: str) -> str | None:
    """Resolve a name as git would, with any ~N or ^ after it. Returns None if git does not know it."""
    base, steps = split_ancestry(name)
    if not re.fullmatch(GIT_NAME, name):
        return None
    commit = mirror.find(name)
    if commit or not (steps or base == "nightly"):
        return commit
    # A clone of the user's own may have the branch only as a remote's.
    commit = mirror.find(base) or (_nightlies(mirror)[0].commit if base == "nightly" else None)
    return commit and _ancestor(mirror, commit, steps, name)


def _ancestor(mirror: Mirror, commit: str, steps: str, name: str) -> str:
    found = mirror.git.attempt("rev-parse", "--verify", "--quiet", commit + steps)
    if found.code:
        raise UsageError(f"'{without_credentials(name)}' leads to a parent that does not exist.", "Take fewer steps.")
    return found.text


def _by_meaning(mirror: Mirror, revision: Revision, name: str) -> NamedCommit:
    if revision.pull:
        return _pull_request(mirror, revision, name)
    if revision.commit:
        return _commit(mirror, revision.commit, name)
    if revision.night:
        return _night(mirror, revision, name)
    if revision.unreleased:
        raise UsageError(
            f"'{name}' matches every commit on the way to that release.",
            "Give the +git part of the version too, or what `torch.version.git_version` says.",
        )
    tag = revision.release
    if commit := mirror.find(f"refs/tags/{tag}"):
        return _at(mirror, commit)
    raise UsageError(
        f"'{name}' is not a commit, tag or branch of {mirror.shown}, which has no release {tag}.",
        "Check the version. If --upstream is a clone of your own, run `git fetch --tags` there.",
    )


def _commit(mirror: Mirror, prefix: str, name: str) -> NamedCommit:
    commit = mirror.by_prefix(prefix) or mirror.in_local_upstream(prefix)
    if commit is None:
        mirror.update_releases()
        commit = mirror.by_prefix(prefix)
    if commit is None:
        raise UsageError(
            f"The commit of '{name}' is not on main, nightly or a release branch of {mirror.shown}.",
            "Give all 40 digits, which `torch.version.git_version` has. If it is of a fork, name that with --upstream.",
        )
    return _at(mirror, commit)


def _nightlies(mirror: Mirror) -> list[Nightly]:
    if not (nightlies := mirror.nightlies()):
        raise UsageError(f"{mirror.shown} has no nightly release on a branch named nightly.", "Name a commit instead.")
    return nightlies


def _night(mirror: Mirror, revision: Revision, name: str) -> NamedCommit:
    try:
        day = date.fromisoformat(revision.night).isoformat()
    except ValueError:
        raise UsageError(f"'{name}' is neither a commit nor a real date.", "Write a night as 2026-08-21.") from None
    nightlies = _nightlies(mirror)
    night = next((night for night in nightlies if night.date == day), None)
    if night is None:
        raise UsageError(f"{mirror.shown} has no nightly of {day}.", _nearest(day, [night.date for night in nightlies]))
    sha = mirror.resolve(night.source)
    if revision.version:  # torchvision's nightlies have the same dates, and a typo in one can name another night.
        stated = re.match(rb"\d+\.\d+\.\d+", mirror.files(sha, ("version.txt",)).get("version.txt", b""))
        if stated and stated[0].decode() != revision.full_version:
            raise UsageError(
                f"The nightly of {day} was torch {stated[0].decode()}, so it is not '{name}'.",
                f"Check the version, or name the night as {day}.",
            )
    return NamedCommit(sha, night)


def _nearest(day: str, dates: list[str]) -> str:
    """Word the fix for a date with no nightly."""
    before = max((other for other in dates if other < day), default=None)
    after = min((other for other in dates if other > day), default=None)
    if before and after:
        return f"The nearest are {before} and {after}."
    return f"The newest is {before}." if before else f"The oldest is {after}."


@dataclass(frozen=True)
class _Mention:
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

    def reverts(self, landing: "_Mention", number: str) -> bool:
        says_so = re.search(rf"^(This reverts commit {landing.sha}|Reverted \S+/pull/{number}\b)", self.body, re.M)
        return bool(says_so)

    @property
    def repository(self) -> str:
        """The repository in which its pull request was opened, if the message says."""
        repositories = [name.lower() for name, _ in _TRAILER.findall(self.body)]
        return repositories[-1] if repositories else ""


def _mentions(mirror: Mirror, number: str, refs: str) -> list[_Mention]:
    """List the commits that mention the number, newest first, on the branches that match the pattern `refs`."""
    tips = mirror.git("for-each-ref", "--format=%(objectname)", refs).split()
    if not tips:
        return []
    wanted = ("--extended-regexp", f"--grep=(#|/pull/){number}([^0-9]|$)")
    log = mirror.git("log", "--first-parent", "-z", "--format=%H%n%s%n%b", *wanted, *tips, "--")
    return [_Mention(*f"{entry}\n\n".split("\n", 2)) for entry in log.split("\0") if entry]


def _pull_request(mirror: Mirror, revision: Revision, name: str) -> NamedCommit:
    """Find a pull request's last landing, on main or else on a release branch."""
    number = revision.pull
    mirror.update()
    found = _mentions(mirror, number, "refs/heads/main")
    if not any(mention.lands(number) for mention in found):
        mirror.update_releases()
        found = _mentions(mirror, number, RELEASES)
    landings = [mention for mention in found if mention.lands(number)]
    if not _is_ours(mirror, revision.repository):
        landings = [landing for landing in landings if landing.repository == revision.repository]
        if not landings:
            raise UsageError(f"'{name}' is of another repository than {mirror.shown}.", "Name that with --upstream.")
    if not landings:
        raise UsageError(
            f"Pull request #{number} has not landed on main or a release branch of {mirror.shown}.",
            f"For its own newest commit, name pull/{number}/head.",
        )
    last, *earlier = landings
    warnings = []
    if earlier:
        others = ", ".join(landing.sha[:12] for landing in earlier)
        warnings.append(f"#{number} landed more than once, and the last landing is taken. The earlier ones: {others}.")
    reverts = [later for later in found[: found.index(last)] if later.reverts(last, number)]
    if reverts:
        warnings.append(f"#{number} was reverted in {reverts[0].sha[:12]}.")
    return NamedCommit(last.sha, warning=" ".join(warnings))


def _is_ours(mirror: Mirror, repository: str) -> bool:
    """Tell whether a pull request's repository is the upstream. PyTorch's counts as that of any mirror or clone."""
    address = mirror.shown.lower().rstrip("/").removesuffix(".git")
    return repository in ("", "pytorch/pytorch") or address.endswith((f"/{repository}", f":{repository}"))
