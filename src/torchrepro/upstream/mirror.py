"""Read PyTorch's history from a cached partial clone of the upstream.

The clone has the commits and trees of `main` and `nightly`. Files, other branches and tags are fetched on demand. When
git reports damage, the clone is checked with `git fsck`, and fetched again if need be.

Each commit of `nightly` names in its subject the commit of main that it was cut from, its *source*.
"""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import Struct

from torchrepro.model.progress import Progress
from torchrepro.upstream.git import Git
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured
from torchrepro.util.state import Home, locked
from torchrepro.util.text import without_credentials

FULL_ID = re.compile(r"[0-9a-f]{40}")
PREFIX = re.compile(r"[0-9a-f]{4,40}")
_NIGHTLY = re.compile(r"(\d{4}-\d\d-\d\d) nightly release \(([0-9a-f]{40})\)")
_ABSENT = re.compile("couldn't find remote ref|not our ref|unadvertised object|invalid refspec|no such remote ref")
# What git says of a damaged repository. It only prompts a check, which takes too long to follow every failure.
_SUSPECT = re.compile(
    rb"(?m)^(error|fatal|warning): .*(corrupt|is empty|too small|broken|inflate|unpack|index|pack(file|ed-refs)|graph"
    rb"|not a git repository|bad (\w+ )?(config|object|ref|tree|shallow)"
    rb"|(unable to|[Cc]ould not|cannot) (read (\w+ object )?[0-9a-f]{40}|parse))"
)
_LOCAL_SERVER = "git -c uploadpack.allowFilter=true -c uploadpack.allowAnySHA1InWant=true upload-pack"
_BRANCHES = ("main", "nightly")
RELEASES = "refs/releases"  # The release branches, once something was looked for in them.
_MAX_ANCESTORS = 20_000  # Over a year of PyTorch.


@dataclass(frozen=True)
class Nightly:
    """One night's commit on the branch `nightly`."""

    date: str
    commit: str
    source: str  # The commit of main that it was cut from.


class CommitInfo(Struct, frozen=True):
    sha: str
    author: str
    subject: str
    pull_request: str | None = None  # An http(s) address.


@dataclass(frozen=True)
class FileChange:
    """How one file differs between two commits. A side that lacks the file is None."""

    before: str | None  # Object ids.
    after: str | None
    modes: frozenset[str]  # Of the sides that have the file, as git writes them: 100644.

    @property
    def is_edit(self) -> bool:
        return bool(self.before and self.after)


Diff = dict[str, FileChange]


def _parse_diff(raw: str) -> Diff:
    fields = raw.lstrip("\0\n").split("\0")
    changes = {}
    for header, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, *ids = header.lstrip(":").split()[:4]
        before, after = (name if name.strip("0") else None for name in ids)
        changes[path] = FileChange(before, after, frozenset({old_mode, new_mode} - {"000000"}))
    return changes


@dataclass(frozen=True)
class _RepairingGit(Git):
    """Calls `repair` and repeats a command when git reports damage, which it may do and still exit with 0."""

    repair: Callable[[], None] = field(kw_only=True)

    def attempt(self, *arguments: str, stdin: bytes = b"", fetches_lazily: bool = True) -> Captured:
        result = super().attempt(*arguments, stdin=stdin, fetches_lazily=fetches_lazily)
        if not _SUSPECT.search(result.stderr):
            return result
        self.repair()
        return super().attempt(*arguments, stdin=stdin, fetches_lazily=fetches_lazily)


class Mirror:
    """The clone of one upstream. It is made or updated when first needed, once for each invocation."""

    def __init__(
        self, url: str, home: Home, progress: Progress, named_by: str = "--upstream", is_whole: bool = False
    ) -> None:
        self.url, self.named_by = url, named_by
        self.shown = without_credentials(url)
        self.path = home.cache / "mirrors" / hashlib.sha256(self.shown.encode()).hexdigest()[:16]
        local = Path(url.removeprefix("file://"))
        # A partial clone of a shallow one asks for each missing parent in turn, and starts git without end.
        is_shallow = local.is_dir() and Git(local).attempt("rev-parse", "--is-shallow-repository").text == "true"
        self._is_shallow, is_whole = is_shallow, is_whole or is_shallow
        self._how = "--update-shallow" if is_whole else "--filter=blob:none"
        if is_whole:
            self.path = self.path.with_name(f"{self.path.name}-{'shallow' if is_shallow else 'whole'}")
        # The address is given on each call rather than stored, as it may hold a token.
        origin = [f"remote.origin.url={url}"]
        if not is_whole:
            origin += ["remote.origin.promisor=true", "remote.origin.partialclonefilter=blob:none"]
        if local.is_dir():
            origin.append(f"remote.origin.uploadpack={_LOCAL_SERVER}")
        self.git = _RepairingGit(self.path, tuple(origin), is_cache=True, repair=self._repair)
        self._offline = replace(self.git, settings=())  # With no remote, git fetches no missing object.
        self._progress = progress
        self._updated = False
        self._checked = False

    @property
    def origin(self) -> str:
        """The address from which relative addresses of submodules start."""
        return self.url

    def _repair(self) -> None:
        """Fetch a damaged mirror again. It is checked only once, since the damage may be the upstream's."""
        if self._checked:
            return
        self._checked = True
        with locked(self.path, self._progress.say):
            if self.git.attempt("fsck", "--no-dangling", fetches_lazily=False).code == 0:
                return
            self._progress.warn(f"The copy of {self.shown} in {self.path} is damaged, so it is fetched again.")
            shutil.rmtree(self.path, ignore_errors=True)
        self._updated = False
        self.update()

    def create(self) -> None:
        """Make the clone if there is none, and clear up after a killed git. Hold the lock on it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "objects").exists():
            Git(self.path, is_cache=True)("init", "--quiet", "--bare", "--template=")
        remove_stale_locks(self.path)

    def _fetch_under_lock(self, refspecs: tuple[str, ...]) -> Captured:
        git = Git(self.path, self.git.settings, is_cache=True)  # It must not repair, which takes the same lock.
        with locked(self.path, self._progress.say):
            self.create()
            options = ("--quiet", "--no-tags", "--no-write-fetch-head", self._how)
            return git.attempt("fetch", *options, "origin", *refspecs, fetches_lazily=False)

    def _fetch(self, *refspecs: str) -> bool:
        """Fetch refs. Returns False if the upstream lacks one of them."""
        result = self._fetch_under_lock(refspecs)
        if _SUSPECT.search(result.stderr):
            self._repair()
            result = self._fetch_under_lock(refspecs)
        if result.code and not _ABSENT.search(result.complaint):
            raise InfraError(
                f"Cannot fetch from {self.shown}:\n{result.complaint}", f"Check the network and {self.named_by}."
            )
        return not result.code

    def update(self) -> None:
        """Fetch main and nightly, unless that has been done."""
        if self._updated:
            return
        self._progress.say(f"Fetching main and nightly from {self.shown}")
        refspecs = [f"+refs/heads/{branch}:refs/heads/{branch}" for branch in _BRANCHES]
        if not self._fetch(*refspecs):  # A fork may lack one of them.
            for branch in _BRANCHES:  # And a clone of the user's own may have it only as a remote's.
                places = ("heads", "remotes/upstream", "remotes/origin") if Path(self.url).is_dir() else ("heads",)
                for place in places:
                    if self._fetch(f"+refs/{place}/{branch}:refs/heads/{branch}"):
                        break
        self._updated = True

    def update_releases(self) -> None:
        """Fetch the release branches, to below RELEASES."""
        self._fetch(f"+refs/heads/release/*:{RELEASES}/own/*", f"+refs/remotes/origin/release/*:{RELEASES}/of-origin/*")

    def _commits_matching(self, prefix: str) -> list[str]:
        """List the commits in the clone that start with the prefix, without asking the upstream."""
        if not (self.path / "objects").exists():
            return []
        objects = self._offline("rev-parse", f"--disambiguate={prefix}").split()
        return [name for name in objects if self.git("cat-file", "-t", name) == "commit"]

    def has(self, commit: str) -> bool:
        """Tell whether the clone holds the commit with this full id, without asking the upstream."""
        return bool(FULL_ID.fullmatch(commit) and self._commits_matching(commit))

    def resolve(self, name: str) -> str:
        """Return the full id of a prefix, tag or branch. For a nightly commit, return its source."""
        if (commit := self.find(name)) is None:
            raise UsageError(
                f"'{name}' is not a commit, tag or branch of {self.shown}.",
                "A prefix needs 4 digits or more. For a commit that is not on main or nightly, give all 40.",
            )
        nightly = self.nightly_at(commit)
        return self.resolve(nightly.source) if nightly else commit

    def find(self, name: str) -> str | None:
        """Return the commit of a prefix, tag or branch, or None. A nightly commit is returned as it is."""
        commit = self.by_prefix(name.lower()) if PREFIX.fullmatch(name.lower()) else None
        return commit or self._by_ref(name) or self.in_local_upstream(name)

    def nightly_at(self, commit: str) -> Nightly | None:
        found = _NIGHTLY.match(self.subject(commit))
        return Nightly(found[1], commit, found[2]) if found else None

    def by_prefix(self, prefix: str) -> str | None:
        if self.has(prefix):
            return prefix
        self.update()
        if FULL_ID.fullmatch(prefix) and not self._commits_matching(prefix):
            self._fetch(f"+{prefix}:refs/asked/{prefix}")
        matches = self._commits_matching(prefix)
        if len(matches) > 1:
            raise ambiguous(prefix, [f"{commit} {self.subject(commit)}" for commit in matches])
        return matches[0] if matches else None

    def _by_ref(self, name: str) -> str | None:
        if not re.fullmatch(r"\w[\w./+-]*", name) or FULL_ID.fullmatch(name):
            return None
        local = f"refs/asked/{hashlib.sha256(name.encode()).hexdigest()}"
        return self.git("rev-parse", f"{local}^{{commit}}") if self._fetch(f"+{name}:{local}") else None

    def in_local_upstream(self, name: str) -> str | None:
        """Look a name up in an upstream that is a local clone, which also knows its other branches and HEAD~2."""
        if not Path(self.url).is_dir():
            return None
        found = Git(Path(self.url)).attempt("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return None if found.code else self.by_prefix(found.text)

    def subject(self, commit: str) -> str:
        return self.git("log", "-1", "--format=%s", commit)

    def log(self, *revisions: str) -> list[CommitInfo]:
        """List commits along first parents, newest first."""
        commits = []
        for entry in self.git("log", "--first-parent", "-z", "--format=%H%n%an%n%s%n%b", *revisions, "--").split("\0"):
            if entry:
                sha, author, subject, body = (entry + "\n\n\n").split("\n", 3)
                link = re.search(r"^Pull Request resolved: (https?://[\w./-]+)", body, re.MULTILINE)
                commits.append(CommitInfo(sha, author, subject, link[1] if link else None))
        return commits

    def reverted(self, old: str, new: str) -> set[str]:
        """Return the commits that those in old..new revert, going by the line that `git revert` writes."""
        messages = self.git("log", "--format=%b", f"{self.resolve(old)}..{self.resolve(new)}", "--")
        return set(re.findall(r"^This reverts commit ([0-9a-f]{40})", messages, re.MULTILINE))

    def ancestors(self, commit: str) -> list[str]:
        """List the commit itself and then those before it, the nearest first."""
        return self.git("rev-list", f"--max-count={_MAX_ANCESTORS}", self.resolve(commit)).split()

    def has_in_history(self, commit: str, earlier: str) -> bool:
        """Tell whether `earlier` is the commit or one of its ancestors. In a shallow clone, an unknown one may be."""
        commit = self.resolve(commit)
        if not (FULL_ID.fullmatch(earlier) and self._commits_matching(earlier)):
            return self._is_shallow
        return self._offline.attempt("merge-base", "--is-ancestor", earlier, commit).code != 1

    def is_on_a_branch(self, commit: str) -> bool:
        """Tell whether main or a release branch has the commit. A rewrite of the history can drop it from all."""
        if self.has_in_history("main", commit):
            return True
        self.update_releases()
        return bool(self._offline.attempt("for-each-ref", f"--contains={commit}", RELEASES).text)

    def nightlies(self) -> list[Nightly]:
        """List the nights, newest first."""
        self.update()
        log = self.git.attempt("log", "--first-parent", "--format=%H %s", "refs/heads/nightly", "--").text
        nights = []
        for line in log.splitlines():
            commit, _, subject = line.partition(" ")
            if found := _NIGHTLY.match(subject):
                nights.append(Nightly(found[1], commit, found[2]))
        return nights

    def latest_source(self) -> str:
        """Return the commit of main that the latest nightly was cut from."""
        if not (nightlies := self.nightlies()):
            raise UsageError(f"{self.shown} has no nightly release on a branch named nightly.", "Pass --sha.")
        return self.resolve(nightlies[0].source)

    def previous_source(self, commit: str) -> str | None:
        """Return the source of the last nightly before `commit`.

        It is never `commit`, though two nights can share one.
        """
        sources = list(dict.fromkeys(nightly.source for nightly in self.nightlies()))
        if commit in sources:
            earlier = sources[sources.index(commit) + 1 :]
            return earlier[0] if earlier else None
        ancestors = set(self.git("rev-list", "--first-parent", f"--max-count={_MAX_ANCESTORS}", commit).split())
        return next((source for source in sources if source in ancestors), None)

    def files(self, commit: str, paths: tuple[str, ...]) -> dict[str, bytes]:
        """Read the commit's regular files at or under `paths`."""
        if not paths:
            return {}
        self.resolve(commit)
        entries = self.git.raw("ls-tree", "-r", "-z", commit, "--", *paths).decode(errors="replace").split("\0")
        blobs = {entry.partition("\t")[2]: entry.split()[2] for entry in entries if entry.startswith("100")}
        contents = self.blobs(list(blobs.values()))
        return {path: contents[blob] for path, blob in blobs.items()}

    def blobs(self, ids: Collection[str]) -> dict[str, bytes]:
        """Read files by their object ids.

        Missing ones are fetched in one request, where git would make one for each.
        """
        if not ids:
            return {}
        wanted = "".join(f"{blob}\n" for blob in dict.fromkeys(ids)).encode()
        known = self._offline.attempt("cat-file", "--batch-check", stdin=wanted).text
        if missing := [line.split()[0] for line in known.splitlines() if line.endswith("missing")]:
            options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--filter=blob:none", "--stdin")
            git = replace(self.git, settings=(*self.git.settings, "fetch.negotiationAlgorithm=noop"))
            git.raw("fetch", *options, "origin", stdin="\n".join(missing).encode())
        stream, contents = io.BytesIO(self.git.raw("cat-file", "--batch", stdin=wanted)), {}
        while header := stream.readline().split():
            contents[header[0].decode()] = stream.read(int(header[2]) + 1)[:-1]
        return contents

    def diff(self, old: str, new: str) -> Diff:
        """List the files that differ between two commits. A rename is a deletion and an addition."""
        return _parse_diff(os.fsdecode(self.git.raw("diff-tree", "-r", "-z", "--no-renames", old, new)))

    def diffs(self, revisions: str) -> dict[str, Diff]:
        """Return the diff of each commit of a range against its first parent, along first parents."""
        options = ("--first-parent", "-m", "--no-renames", "--raw", "--no-abbrev", "-z", "--format=%x01%H")
        entries = os.fsdecode(self.git.raw("log", *options, revisions, "--")).split("\x01")[1:]
        return {entry[:40]: _parse_diff(entry[40:]) for entry in entries}

    def patches(self, commits: Collection[str]) -> dict[str, str]:
        """Return each commit's changed lines, under the functions that hold them. Fetch their `blobs` first."""
        options = ("--no-walk", "--stdin", "--first-parent", "-m", "--no-renames", "--unified=0", "--format=%x00%H")
        text = self.git.raw("log", *options, stdin="\n".join(commits).encode()).decode(errors="replace")
        return {entry[:40]: entry[40:] for entry in text.split("\0")[1:]}

    def contents(self, diff: Diff) -> dict[str, bytes | None]:
        """Read each changed file as it is after the change. A deleted file gives None."""
        blobs = self.blobs([change.after for change in diff.values() if change.after])
        return {path: blobs[change.after] if change.after else None for path, change in diff.items()}

    def names(self, commit: str, folder: str) -> list[str]:
        """List the paths under a folder, in a commit or in a tree of the clone."""
        if not FULL_ID.fullmatch(commit) or self._offline.attempt("cat-file", "-e", commit).code:
            self.resolve(commit)
        return self.git("ls-tree", "-r", "-z", "--name-only", commit, "--", folder).strip("\0").split("\0")


def ambiguous(prefix: str, candidates: list[str]) -> UsageError:
    """Make the error for a prefix that matches several commits."""
    return UsageError(
        "\n  ".join([f"'{prefix}' matches several commits:", *sorted(candidates)[:10]]), "Give more digits."
    )


def remove_stale_locks(git_dir: Path) -> None:
    """Remove the lock files that a killed git left. Call it only while holding our own lock on the repository."""
    for lock in [*git_dir.glob("*.lock"), *git_dir.glob("refs/**/*.lock"), *git_dir.glob("modules/**/*.lock")]:
        if lock.is_file():
            lock.unlink()
