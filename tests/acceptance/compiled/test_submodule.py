"""pocketfft becomes a submodule, with the same path and content, so each build compiles the one file that uses it."""

import shutil

from lab import TORCHREPRO
from projects import new_repository

PATH, HEADER = "debian/pocketfft", "pocketfft_hdronly.h"
DIRECTION = "ExecC2C{forward}"
ROUND_TRIP = "python -c 'import torch; x = torch.arange(4.0) + 0j; assert torch.fft.ifft(torch.fft.fft(x)).allclose(x)'"


def test_a_commit_is_found_inside_pocketfft(host, tmp_path):
    upstream = host.upstream
    upstream.git("reset", "--quiet", "--hard", host.base)
    library = new_repository(
        tmp_path / "pocketfft", {file.name: file.read_text() for file in (upstream.path / PATH).iterdir()}
    )
    library.commit({HEADER: f"{library.read(HEADER)}// A comment.\n"})
    planted = library.commit({HEADER: (DIRECTION, "ExecC2C{true}")})
    newest = library.commit({"README.md": f"{library.read('README.md')}A line.\n"})

    def pin(commit):
        upstream.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{PATH}")
        return upstream.commit({".gitmodules": f'[submodule "pocketfft"]\npath = {PATH}\nurl = {library.path}\n'})

    upstream.git("rm", "--quiet", "-r", "--cached", PATH)
    shutil.rmtree(upstream.path / PATH)
    (upstream.path / PATH).mkdir()
    good, moved = pin(library.first), pin(newest)
    bad = upstream.commit({"torch/functional.py": f"{upstream.read('torch/functional.py')}# A comment.\n"})

    found = host.run(*TORCHREPRO, "bisect", "--good", good, "--bad", bad, "--command", ROUND_TRIP)
    print(f"{found['compiles']} compiles, {found['probes']} test runs\n{found['markdown']}")
    (outer,) = found["results"]
    assert (outer["verdict"], outer["repository"], outer["commits"]) == ("culprit", "pytorch", [moved])
    inner = outer["inside"]
    assert inner, outer["notes"]
    assert (inner["verdict"], inner["repository"], inner["commits"]) == ("culprit", PATH, [planted])
    assert (inner["good"], inner["bad"]) == (library.first, newest)
