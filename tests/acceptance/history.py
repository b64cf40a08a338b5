"""Short histories on real PyTorch that take no compile: their C++ changes are comments, so 2.6.0's binaries fit."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from acceptance.real_pytorch import GIT_ENVIRONMENT, INSTALLED_TORCH, RealPyTorch, with_files

NATIVE = ("aten/src/ATen/DLConvertor.cpp", "torch/csrc/Module.cpp")
COMMENTED = ("torch/_tensor.py", NATIVE[0], "torch/utils/dlpack.py", "torch/functional.py", NATIVE[1])


@dataclass(frozen=True)
class History:
    pytorch: RealPyTorch
    upstream: Path
    shas: list[str]  # 2.6.0 itself comes first.

    def image(self, position):
        """What a build of that commit would give."""
        sha = self.shas[position]
        changed = _git(self.upstream, "diff", "--name-only", self.shas[0], sha).split()
        texts = {path: _git(self.upstream, "show", f"{sha}:{path}") for path in changed}
        installed = {
            INSTALLED_TORCH + path.removeprefix("torch"): text
            for path, text in texts.items()
            if path.startswith("torch/") and path.endswith(".py")
        }
        files = installed | {f"/pytorch/{path}": text for path, text in texts.items()}
        return with_files(self.pytorch.image, files) if files else self.pytorch.image

    def options(self, good=0, bad=-1):
        """The words that make `bisect` search between two positions."""
        ends = ("--good", self.shas[good], "--bad", self.shas[bad])
        images = ("--good-image", self.image(good), "--bad-image", self.image(bad))
        return (*ends, *images, "--platform=cpu", "--upstream", self.upstream)


def make_history(pytorch, upstream, length, edits, commented=COMMENTED):
    """`edits` maps a position to a path, and a text in it and its replacement. Each other commit adds a comment."""
    upstream.mkdir()
    paths = {*commented, *(path for path, _, _ in edits.values())}
    _git(upstream, "clone", "--quiet", "--shared", "--no-checkout", pytorch.upstream, ".")
    _git(upstream, "sparse-checkout", "set", "--no-cone", *(f"/{path}" for path in paths))
    _git(upstream, "checkout", "--quiet", "main")
    shas = [pytorch.sha]
    for number in range(1, length + 1):
        path = commented[number % len(commented)]
        comment = f"{'#' if path.endswith('.py') else '//'} Change {number}\n"
        path, old, new = edits.get(number, (path, "", comment))
        text = (upstream / path).read_text()
        assert old in text, f"{path} does not have {old!r}"
        (upstream / path).write_text(text.replace(old, new, 1))
        _git(upstream, "commit", "--quiet", "--all", "--message", f"Change {number}")
        shas.append(_git(upstream, "rev-parse", "HEAD").strip())
    return History(pytorch, upstream, shas)


def _git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], env=os.environ | GIT_ENVIRONMENT, text=True)
