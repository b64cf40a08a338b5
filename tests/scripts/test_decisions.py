"""When the bootstrap sets up, and with which Python. Nothing is installed here."""

import importlib.util
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bootstrap
import checks


def load(root):
    spec = importlib.util.spec_from_file_location("copied_bootstrap", root / "scripts/bootstrap.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def copy(tmp_path):
    """The bootstrap of another checkout, which holds only what the bootstrap reads."""
    root = tmp_path / "checkout"
    (root / "scripts").mkdir(parents=True)
    for name in ("scripts/bootstrap.py", "constraints.txt", "pyproject.toml"):
        shutil.copy(bootstrap.ROOT / name, root / name)
    return load(root)


class Installer:
    """Stands in for venv and pip."""

    def __init__(self):
        self.installs = []
        self.error = None

    def __call__(self, argv, **_):
        if "venv" in argv:
            env = Path(argv[-1])
            shutil.rmtree(env, ignore_errors=True)
            (env / "bin").mkdir(parents=True)
            (env / "bin/python").touch()
        elif "pip" in argv:
            time.sleep(0.05)  # Long enough for concurrent callers to meet.
            if self.error:
                raise self.error
            self.installs.append(argv)
        return subprocess.CompletedProcess(argv, 0)


@pytest.fixture
def installer(monkeypatch):
    monkeypatch.setattr(subprocess, "run", Installer())
    return subprocess.run


def test_concurrent_and_later_callers_share_one_set_up(copy, installer):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: copy.ensure(), range(4)))
    copy.ensure()
    assert len(installer.installs) == 1


@pytest.mark.parametrize("name", ["constraints.txt", "pyproject.toml"])
def test_a_changed_input_sets_up_again(copy, installer, name):
    copy.ensure()
    (copy.ROOT / name).write_text("# changed")
    copy.ensure()
    assert len(installer.installs) == 2


def test_a_moved_checkout_sets_up_again(copy, installer, tmp_path):
    copy.ensure()
    load(copy.ROOT.rename(tmp_path / "moved")).ensure()
    assert [argv[-1] for argv in installer.installs] == [str(copy.ROOT), str(tmp_path / "moved")]


def test_a_removed_python_sets_up_again(copy, installer):
    copy.ensure()
    (copy.BIN / "python").unlink()
    copy.ensure()
    assert len(installer.installs) == 2


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt(), 130), (subprocess.CalledProcessError(1, "pip"), 3)])
def test_an_unfinished_set_up_is_done_again(copy, installer, error, code):
    installer.error = error
    with pytest.raises(SystemExit) as stop:
        copy.ensure()
    assert stop.value.code == code
    installer.error = None
    copy.ensure()
    assert len(installer.installs) == 1


def test_the_dev_group_is_added_once_and_only_on_request(copy, installer):
    copy.ensure()
    copy.ensure_dev_group()
    copy.ensure_dev_group()
    assert ["mypy" in argv for argv in installer.installs] == [False, True]


@pytest.fixture
def old_machine(tmp_path, monkeypatch):
    """A folder that is all of PATH, where python3 and python3.11 both fail the probe."""
    for name in ("python3", "python3.11"):
        (tmp_path / name).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python3"))
    return tmp_path


def test_finds_a_newer_python_past_one_that_does_not_work(old_machine):
    (old_machine / "python3.12").symlink_to(Path(sys.base_prefix, "bin/python3"))
    assert bootstrap.find_python() == str(old_machine / "python3.12")


def test_says_how_to_install_python(copy, old_machine, capsys):
    with pytest.raises(SystemExit) as stop:
        copy.ensure()
    assert stop.value.code == 3
    assert "dnf install python3.12" in capsys.readouterr().err


def test_stays_only_where_this_checkout_is_installed(copy):
    assert bootstrap.has_this_checkout()
    assert not copy.has_this_checkout()


def test_leaves_when_a_dependency_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "PYPROJECT", tmp_path / "pyproject.toml")
    bootstrap.PYPROJECT.write_text('project.dependencies = ["rich>=1", "not-installed>=1"]')
    assert not bootstrap.has_this_checkout()


def test_shell_scripts_are_found_by_suffix_or_first_line(tmp_path):
    files = {
        "sourced.sh": "x=1",
        "run": "#!/usr/bin/env bash\n",
        "tool": "#!/usr/bin/env python3\n# sh\n",
        "ignored.sh": "",
        ".gitignore": "ignored.sh",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert checks.shell_scripts(tmp_path) == ["run", "sourced.sh"]
