"""Follow a test back through renames and moves, from git alone."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.model.testid import TestId, join_id
from torchrepro.upstream.testsource import SourceTest, SourceTree

# Short tests look alike, and a wrong match would blame a commit for another test's failure. So a test that changed
# its name must keep most of its lines, while one that kept its name may change more, as when it gains a device.
_SAME_LINES, _SAME_WORDS = 0.75, 0.6


def earlier_names(commit_range: CommitRange, test_id: str) -> list[tuple[int, str]]:
    """List a test's earlier ids, latest first. Each holds below the position that it comes with."""
    mirror, names = commit_range.mirror, []
    tree = cache(lambda position: SourceTree(mirror, commit_range.sha(position)))
    position = commit_range.last
    while position and test_id.startswith("test/"):
        parsed = TestId.parse(test_id)
        file, case, class_name, function = parsed.file, parsed.case, parsed.owner, parsed.name
        test = tree(position).definition(file, class_name, function) if case else None
        if case and test is None:
            break
        watched = {file, *tree(position).imported_files(file)}
        steps = [at for at in range(position, 0, -1) if watched & commit_range.paths[at]]
        if test:  # Fetch every version in one request.
            mirror.blobs([tree(at - 1).blobs[path] for at in steps for path in watched & tree(at - 1).blobs.keys()])
        arrival = next((at for at in steps if not _has(tree(at - 1), file, test)), None)
        if arrival is None:
            break
        before, after = tree(arrival - 1), tree(arrival)
        gone, added = _gone_and_added(before, after, {file, *commit_range.paths[arrival]})
        if test:
            old = _predecessor(test, gone, added)
            old_id = _id_as(old, test, class_name, function) if old else None
        else:
            old_id = _earlier_file(file, gone, added, after)
        if old_id is None:
            break
        names.append((arrival, old_id))
        position, test_id = arrival - 1, old_id
    return names


def _has(tree: SourceTree, file: str, test: SourceTest | None) -> bool:
    return test in tree.tests(file, test.owner) if test else file in tree.blobs


def _gone_and_added(
    before: SourceTree, after: SourceTree, changed: Iterable[str]
) -> tuple[dict[SourceTest, str], dict[SourceTest, str]]:
    """Find the tests that a commit removed and those that it added, each with its source."""
    changed = [path for path in changed if path.startswith("test/")]
    # The classes of test/jit/ run in test/test_jit.py, which need not have changed.
    runners = tuple(f"test/test_{path.split('/')[1]}" for path in changed if path.count("/") > 1)
    sides = []
    for tree in (before, after):
        files = tree.read([*changed, *(path for path in tree.blobs if path.startswith(runners))])
        sides.append(
            {test: body for file in files if tree.runs_itself(file) for test, body in tree.tests(file).items()}
        )
    old, new = sides
    return {test: old[test] for test in old.keys() - new.keys()}, {test: new[test] for test in new.keys() - old.keys()}


def _likeness(old: list[str], new: list[str]) -> float:
    return SequenceMatcher(None, old, new, autojunk=False).ratio()


def _words(body: str) -> list[str]:
    return [word for word in re.findall(r"\w+|[-+*/<>!%@]", body) if word not in ("self", "device")]


def _predecessor(test: SourceTest, gone: dict[SourceTest, str], added: dict[SourceTest, str]) -> SourceTest | None:
    """Find the removed test that became this one. Returns None if there is none, or no telling which."""
    body, added_names = added.get(test, ""), {other.name for other in added}
    ranks = {}
    for old, old_body in gone.items():
        if old.name == test.name:
            likeness, needed = _likeness(_words(old_body), _words(body)), _SAME_WORDS
        elif old.name in added_names:  # It went elsewhere.
            continue
        elif _words(old_body) == _words(body):
            likeness, needed = 1.0, 1.0
        else:
            likeness, needed = _likeness(old_body.splitlines(), body.splitlines()), _SAME_LINES
        if likeness >= needed:
            kinship = old.owner == test.owner, old.file == test.file, _likeness([*old.owner], [*test.owner])
            ranks[old] = (old.name == test.name, likeness, *kinship)
    best = [old for old, rank in ranks.items() if rank == max(ranks.values())]
    return best[0] if len(best) == 1 else None


def _id_as(old: SourceTest, new: SourceTest, class_name: str, function: str) -> str:
    """Make the old test's id, with the new id's device, dtype and parameters as far as the old test had them."""
    device, suffix = new.device_in(class_name) or "cpu", function.removeprefix(new.name)
    if new.for_each_device and not old.for_each_device:
        suffix = suffix.rpartition(f"_{device}")[0]
    elif old.for_each_device and not new.for_each_device:
        suffix += f"_{device}"
    owner = old.owner + device.upper() if old.for_each_device else old.owner
    return join_id(old.file, owner, old.name + suffix)


def _earlier_file(file: str, gone: dict[SourceTest, str], added: dict[SourceTest, str], now: SourceTree) -> str | None:
    """Find the deleted file that most of this one's tests come from."""
    own = [test for test in added if test.file == file]
    predecessors = (_predecessor(test, gone, added) for test in own)
    origins = [old.file for old in predecessors if old and old.file not in now.blobs]
    return next((origin for origin in origins if 2 * origins.count(origin) > len(own)), None)
