import shutil

import pytest

import bootstrap

FOLDERS = ["config", "docker", "scripts", "src"]
FILES = [".gitignore", "LICENSE", "README.md", "constraints.txt", "noxfile.py", "pyproject.toml", "tasks.py"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree with no environment yet, at a path with a space in it."""
    root = tmp_path_factory.mktemp("copy") / "a checkout"
    for name in FOLDERS:
        shutil.copytree(bootstrap.ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(bootstrap.ROOT / name, root)
    return root
