"""What is installed beside a project."""

import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from lab import ROOT
from small_wheels import wheel

_LIST = """
import pathlib, sys, project
suite, wheel = map(pathlib.Path, sys.argv[1:])
print(*project.without_torch(project.dependencies(wheel, project.for_tests(suite))), sep="\\n")
"""


def wanted(folder, requires=()):
    command = [sys.executable, "-B", "-c", _LIST, folder, wheel(folder, "my_own", "1", requires=requires)]
    lines = subprocess.check_output(command, cwd=ROOT / "docker/scripts", text=True).splitlines()
    return sorted(one.name for one in map(Requirement, filter(None, lines)) if not one.marker or one.marker.evaluate())


def test_its_dependencies_and_those_of_its_tests_but_never_a_torch(tmp_path):
    requires = ["Torch==1.0", "torchy", "a; extra == 'tests'", 'b; extra == "docs"', 'c; extra == "gpu"']
    requires += ['My-Own[gpu]; extra == "test"', 'd; python_version < "3" and extra == "test"']
    groups = '[project]\n[dependency-groups]\ntest = ["e", {include-group = "more"}]\nmore = ["f"]\ndocs = ["g"]\n'
    (tmp_path / "pyproject.toml").write_text(groups)
    assert wanted(tmp_path, requires) == ["a", "c", "e", "f", "torchy"]


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_requirements_files_lead_to_no_other_torch(tmp_path, saved):
    lines = "a>=1 \\\n  --hash=sha256:00  # Why.\n--extra-index-url https://host\n-e .\n-r more.txt\n"
    (tmp_path / "requirements-test.txt").write_bytes(saved(lines))
    (tmp_path / "more.txt").write_bytes(saved("torch==2.0+cpu\nb\n"))
    assert wanted(tmp_path) == ["a", "b"]
