"""Riders under real pytest, which calls its plugins in another order than the sample's runner does."""

import json
import os
import subprocess
import sys

import pytest

from lab import ROOT

SCRIPTS = ROOT / "docker/scripts"
FILE = """
import atexit, sys, pytest
atexit.register(print, "exit handler")
def test_passes(): pass
def test_fails(): raise KeyError
def test_not_asked_for(): raise KeyError
if __name__ == "__main__":
    code = pytest.main([__file__, "-p", "torchrepro_forks", "-p", "counter"])
    print("after pytest")
    sys.exit(code)
"""
COUNTER = "def pytest_collection_finish(session): print('sees', [item.name for item in session.items])"


@pytest.mark.skipif(sys.platform != "linux", reason="tries are forked on Linux only")
def test_each_fork_shows_other_plugins_one_test_and_runs_to_its_exit(tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "work/test_it.py").write_text(FILE)
    (tmp_path / "work/counter.py").write_text(COUNTER)
    cases = json.dumps(["test_fails", "test_missing", "test_passes"])
    launcher = (sys.executable, SCRIPTS / "torchrepro_forks.py", tmp_path / "reports", cases, "60", tmp_path / "work")
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(SCRIPTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    command = (*launcher, "--", "python", "test_it.py")
    output = subprocess.run(command, cwd=tmp_path / "work", env=env, capture_output=True, text=True).stdout
    seen = [line.partition("sees ")[2] for line in output.splitlines() if "sees " in line]
    assert seen == ["['test_fails']", "[]", "['test_passes']"], output
    assert [path.read_text() for path in sorted(tmp_path.glob("reports/*/*.json"))] == ["1", "5", "0"]
    assert output.count("after pytest\nexit handler") == 3
