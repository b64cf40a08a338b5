"""An installed torchrepro carries all that it needs, and works away from any checkout."""

import os
import subprocess
import sys

import pytest

from lab import install_beside_ours


def run(*argv, **options):
    subprocess.run(argv, check=True, **options)


def wheel(checkout, scratch):
    # By way of the sdist, so that is checked too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch / "dist", checkout)
    (built,) = scratch.glob("dist/*.whl")
    return built


def git_url(checkout, scratch):
    repository = scratch / "repository.git"
    git = ["git", f"--git-dir={repository}", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init", "-q", "--bare")
    run(*git, "--work-tree=.", "add", ".", cwd=checkout)
    run(*git, "--work-tree=.", "commit", "-q", "--no-gpg-sign", "-m", "Everything", cwd=checkout)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize(("source", "command"), [(wheel, "demo"), (git_url, "nightly")])
@pytest.mark.slow
def test_it_runs_outside_the_checkout(source, command, checkout, tmp_path):
    env = tmp_path / "env"
    install_beside_ours(source(checkout, tmp_path), env)

    outside = {"cwd": tmp_path, "env": os.environ | {"TORCHREPRO_HOME": str(tmp_path / "home"), "PYTHONPATH": ""}}
    run(env / "bin/python", "-c", "import sys, torchrepro as t; assert t.__file__.startswith(sys.prefix)", **outside)
    options = ["--engine=host"]
    if command == "nightly":  # One whole demo is enough.
        run(env / "bin/torchrepro", "sample", "upstream", **outside)
        options += ["--platform=sample", "--upstream=upstream", "--categories=cpu", "--tier=sanity"]
    run(env / "bin/torchrepro", command, *options, **outside)
