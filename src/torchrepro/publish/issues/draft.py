"""Draft a bug report for PyTorch about each culprit. A person checks and sends it: torchrepro never does."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torchrepro.answers.findings import PYTORCH
from torchrepro.model.testid import TestId
from torchrepro.report.bisect_markdown import answer_blocks
from torchrepro.report.digest import BlamedCommit, BrokenTest
from torchrepro.report.markdown import broken_tests, code_span
from torchrepro.util.state import write_atomically

_MAX_OTHERS = 50


def write_drafts(culprits: Sequence[BlamedCommit], folder: Path, host_folders: Sequence[Path]) -> list[Path]:
    """Write one file for each culprit into `folder`, and return their paths. `host_folders` are hidden in them."""
    culprits = [culprit for culprit in culprits if culprit.blame.repository == PYTORCH]
    paths = [folder / f"upstream-{culprit.blame.commit[:12]}.md" for culprit in culprits]
    for path, culprit in zip(paths, culprits, strict=True):
        write_atomically(path, _draft(culprit, host_folders).encode())
    _remove_overtaken(culprits, set(folder.glob("upstream-*.md")).difference(paths))
    return paths


def _remove_overtaken(culprits: Sequence[BlamedCommit], earlier: Iterable[Path]) -> None:
    """Remove each earlier draft in the folder whose test has another culprit by now."""
    starts = {_title_start(test) for culprit in culprits for test in culprit.tests}
    for path in (path for path in earlier if path.is_file() and not path.is_symlink()):
        title = path.read_text(errors="replace").partition("\n")[0]
        if title.removesuffix(path.stem.removeprefix("upstream-")) in starts:
            path.unlink()


def _title_start(test: BrokenTest) -> str:
    return f"# {code_span(TestId.parse(test.finding.test).label)} fails since "


def _draft(culprit: BlamedCommit, host_folders: Sequence[Path]) -> str:
    first, *others = culprit.tests
    blocks = [_title_start(first) + culprit.blame.commit[:12], *answer_blocks([first.finding], host_folders)]
    if others:
        blocks += ["Runs at the commit and at its parent show that it also broke:", broken_tests(others, _MAX_OTHERS)]
    return "\n\n".join(blocks) + "\n"
