import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest


@dataclass
class Checkout:
    """A clone of the sample, and beside it the folder that its wheel is unpacked into."""

    path: Path

    @property
    def site(self):
        return self.path.with_name("site")

    def run(self, *command, cwd=".", **variables):
        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.site),
            "CONTINUE_THROUGH_ERROR": "True",
            "CUDA_VISIBLE_DEVICES": "",
            **variables,
        }
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 120}
        return subprocess.run(command, cwd=self.path / cwd, env=environment, **options)

    def git(self, *arguments):
        result = self.run("git", *arguments)
        assert result.returncode == 0, result.stdout
        return result.stdout.strip()

    def build(self, **variables):
        return self.run("bash", ".ci/pytorch/build.sh", **variables)

    def install(self, **variables):
        result = self.build(**variables)
        assert result.returncode == 0, result.stdout
        (wheel,) = (self.path / "dist").iterdir()
        shutil.rmtree(self.site, ignore_errors=True)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)
        return result.stdout

    def run_test(self, *arguments, **variables):
        return self.run("python", "test/run_test.py", "--save-xml", *arguments, **variables)

    def cases(self):
        """Every <testcase>, in the order of the processes that wrote them."""
        suites = [ElementTree.parse(path).find("testsuite") for path in self.path.glob("test/test-reports/*/*/*.xml")]
        return [case for suite in sorted(suites, key=lambda suite: suite.get("timestamp")) for case in suite]


@pytest.fixture(scope="session")
def green_build(sample, tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    checkout = Checkout(tmp_path_factory.mktemp("green") / "pytorch")
    shutil.copytree(sample.path, checkout.path)
    checkout.git("checkout", "--quiet", sample.nights[-2])
    checkout.install()
    return checkout


@pytest.fixture
def checkout(green_build, tmp_path):
    """The last green night, built and installed, for one test to change."""
    shutil.copytree(green_build.path.parent, tmp_path, dirs_exist_ok=True)
    return Checkout(tmp_path / "pytorch")
