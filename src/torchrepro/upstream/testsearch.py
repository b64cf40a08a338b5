"""Find the test that a name means from the source of a commit's tests, when there is no run to look in."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from torchrepro.model.testid import EXTERNAL, TestId, file_of, join_id
from torchrepro.model.testnames import DEVICES, Fit, NamedTest, is_for_a_device, read_name
from torchrepro.upstream.testsource import SourceTest, SourceTree
from torchrepro.util.errors import UsageError

_DEFINED = re.compile(rb"^[ \t]*(?:class (\w+)|(?:async )?def (test\w*))", re.MULTILINE)
_MAKES_TESTS = re.compile(rb"setattr\(|globals\(\)\[")  # Then the source does not show every name.


def find_test(text: str, trees: Sequence[SourceTree], devices: Callable[[], Sequence[str]]) -> str:
    """Return the id of the test that `text` names, from the first tree that has it.

    `devices` gives those that a name with no device may mean.
    """
    name = read_name(text)
    file = file_of(name.id)
    if file.startswith(EXTERNAL):
        raise UsageError(f"'{text}' is no test of PyTorch's.", "For a suite's test, name a run of that suite.")
    if name.id and not name.terms:
        return _in_its_runner(trees[0], TestId.parse(name.id)) or _completed(text, trees[0], name, devices)
    if any(file in tree.blobs for tree in trees):
        return name.id
    chosen, nearest = _named_devices(name) or devices(), []
    for tree in trees:
        nearest.append(_best_in(tree, name, chosen))
        if nearest[-1][0] == Fit.SAME:
            break
    fit, ids = min(nearest, key=lambda found: found[0])
    if not name.accepts(fit) and (unseen := _made_at_import(trees[0], name)):
        fit, ids = Fit.SAME, unseen
    return name.only(text, fit, ids, f"at {' or '.join(tree.sha[:12] for tree in trees)}")


def _completed(text: str, tree: SourceTree, given: NamedTest, devices: Callable[[], Sequence[str]]) -> str:
    """Complete an id that names a whole class or lacks its device. Otherwise only a build would show it as absent."""
    name = given.loosened
    if not name.terms or (len(name.terms) > 1 and is_for_a_device(given.id)):
        return given.id
    fit, ids = _best_in(tree, name, _named_devices(name) or devices())
    ids = [test_id for test_id in ids if len(name.terms) == 1 or test_id == given.id or is_for_a_device(test_id)]
    is_meant = fit != Fit.SAME or not ids or given.id in ids
    return given.id if is_meant else name.only(text, fit, ids, f"at {tree.sha[:12]}")


def _named_devices(name: NamedTest) -> list[str]:
    return [device for device in DEVICES if any(_names_device(term, device) for term in name.terms)]


def _names_device(term: str, device: str) -> bool:
    return term.endswith(device.upper()) or bool(re.search(f"_{device}(_|$)", term))


def _in_its_runner(tree: SourceTree, test: TestId) -> str | None:
    """Move an id to the file that runs it. PyTorch's repro line names the class's own file, which may refuse to run."""
    if not test.case or test.file not in tree.blobs or tree.runs_itself(test.file):
        return None
    runners = [runner for runner in _runners(tree, test.file) if tree.definition(runner, test.owner, test.name)]
    return join_id(runners[0], test.case) if len(runners) == 1 else None


def _runners(tree: SourceTree, file: str) -> list[str]:
    """List the files that run this file's tests: itself, or else those that import it."""
    if tree.runs_itself(file):
        return [file]
    mention = f"{PurePosixPath(file).stem} import".encode()
    mentioning = (path for path, source in tree.read(tree.blobs).items() if mention in source)
    return [path for path in mentioning if tree.runs_itself(path) and file in tree.imported_files(path)]


def _files_for(tree: SourceTree, name: NamedTest) -> list[str]:
    """List the files whose text defines a class or function like the name. Parsing all would take a minute."""
    if name.file:
        return (_runners(tree, name.file) or [name.file]) if name.file in tree.blobs else []
    term = next((term for term in name.terms if term.lstrip("_")[:1].isupper()), name.terms[0])

    def is_like(defined: str) -> bool:
        is_inside = term.lower() in defined.lower() if name.is_keyword else defined.startswith(f"{term}_")
        # A device or parameters may follow the name that is defined: TestFooCUDA, test_bar_cuda.
        has_suffix = term.startswith(defined) and re.fullmatch(r"[A-Z0-9]*|[_\[].*", term.removeprefix(defined))
        return is_inside or bool(has_suffix)

    files = [
        path
        for path, source in tree.read(tree.blobs).items()
        if any(is_like((owner or function).decode()) for owner, function in _DEFINED.findall(source))
    ]
    return sorted({runner for file in files for runner in _runners(tree, file)})


def _best_in(tree: SourceTree, name: NamedTest, devices: Sequence[str]) -> tuple[Fit, list[str]]:
    """Return the ids in the tree that fit the name best, and how well they fit."""
    made_from: dict[str, str] = {}
    for file in _files_for(tree, name):
        for test in sorted(tree.tests(file), key=lambda test: len(test.name)):
            made_from |= dict.fromkeys(_ids(test, name.terms, devices), test.name)
    fit, ids = name._replace(file="").best_among(made_from)
    # Any test with parameters might make a name that starts with its own. The one with the longest is meant.
    guessed = [test_id for test_id in ids if TestId.parse(test_id).name in name.terms]
    longest = max((len(made_from[test_id]) for test_id in guessed), default=0)
    return fit, [test_id for test_id in ids if len(made_from[test_id]) >= longest]


def _ids(test: SourceTest, terms: Sequence[str], devices: Sequence[str]) -> Iterator[str]:
    """Yield the ids that a test may have. A part that the source does not show comes from the terms, or else is a *."""
    for device in devices if test.for_each_device else [""]:
        plain = f"{test.name}_{device}" if device else test.name
        functions = [term for term in terms if term.startswith(f"{plain}[")]
        if test.has_parameters:
            whole = (term for term in terms if not device or _names_device(term, device))
            functions += [term for term in whole if test.may_generate(term) and term not in (test.name, plain)]
        for function in functions or [f"{plain}_*" if test.has_parameters else plain]:
            yield join_id(test.file, test.owner + device.upper(), function)


def _made_at_import(tree: SourceTree, name: NamedTest) -> list[str]:
    """Return unverified ids for a class and a function, in the files that make tests as they are imported."""
    if len(name.terms) != 2 or not name.terms[1].startswith("test"):
        return []
    files = tree.read(_files_for(tree, name))
    return [join_id(file, *name.terms) for file, source in files.items() if _MAKES_TESTS.search(source)]
