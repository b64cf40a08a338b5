"""As much of Windows as Linux can show."""

import shutil
import sys

import pytest
import yaml

from lab import TORCHREPRO, case_file, failed_ids

# Like the real ones, they take all their settings from the environment.
BUILD = """set -eu
: "$BUILD_ENVIRONMENT" "$VC_YEAR"
bash .ci/pytorch/build.sh
mkdir -p "$PYTORCH_FINAL_PACKAGE_DIR" && cp dist/*.whl "$PYTORCH_FINAL_PACKAGE_DIR"
"""
TEST = """set -eu
: "$TEST_CONFIG"
cd test
python run_test.py -i test_nn test_torch test_arch --shard "$SHARD_NUMBER" "$NUM_TEST_SHARDS" ${CI:+--save-xml}
[ "$TORCH_CUDA_ARCH_LIST" != 8.9 ] || exit 5
"""
WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys
# Libraries choose by sys.platform, which stays as it is.
import cryptography, filelock, jwt, nox, platformdirs, podman, psutil, requests, rich.console, subprocess, tarfile, venv
for name in "fcntl grp pty pwd resource termios tty".split():
    sys.modules[name] = None
for name in "fork geteuid getpgid getuid killpg mkfifo sched_getaffinity setsid statvfs uname wait4 O_NOFOLLOW".split():
    delattr(os, name)
for name in "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm".split():
    delattr(signal, name)
import torchrepro
names = [module.name for module in pkgutil.walk_packages(torchrepro.__path__, "torchrepro.")]
for name in ("bootstrap", "checks", *(name for name in names if not name.endswith("__main__"))):
    importlib.import_module(name)
print(*names)
"""


def test_every_module_imports_without_posix(machine, pytestconfig):
    done = machine.call(sys.executable, "-c", WITHOUT_POSIX, cwd=pytestconfig.rootpath / "scripts")
    assert "torchrepro.engine.host" in done.stdout.split()


@pytest.fixture
def runner(new_machine, upstream):
    """Makes machines on which the platform windows builds the sample, and needs no GPU."""
    case = case_file("def test_it(self): self.assertNotEqual(os.environ['TORCH_CUDA_ARCH_LIST'], '12.0')")
    upstream.commit({".ci/pytorch/win-build.sh": BUILD, ".ci/pytorch/win-test.sh": TEST, "test/test_arch.py": case})
    settings = {
        "extends": "windows",
        "upstream": str(upstream.path),
        "suite": "sample",
        "build": {"expect": {"cuda": "None"}, "free_space": "64m"},
        "categories": {"sgpu": {"min_gpus": 0, "max_gpus": 0}},
    }

    def make():
        machine = new_machine()
        (machine.config / "platforms/windows.yml").write_text(yaml.safe_dump(settings))
        machine.env |= {"TORCHREPRO_CONFIG_DIR": str(machine.config), "GITHUB_RUN_ID": "7"}
        return machine

    return make


@pytest.mark.slow
def test_the_scripts_build_one_wheel_and_test_it_in_shards_on_other_runners(runner, tmp_path):
    def call(machine, *arguments, cell="-sm120", code=None):
        return machine.call(*TORCHREPRO, *arguments, f"--platform=windows-py312-cu130{cell}", "--json", code=code).json

    builder, other = runner(), runner()
    build = call(builder, "build", "--sha=main", "--output", tmp_path / "wheel", cell="", code=0)
    assert [step["argv"][-1] for step in build["steps"] if step["kind"] == "compile"] == [".ci/pytorch/win-build.sh"]
    test = ("test", "--category=sgpu", "--tier=nightly", "--sha", build["sha"])
    for number, machine in enumerate((builder, other), 1):
        image = call(machine, "build", "--wheel", tmp_path / "wheel", code=0)["image"]["ref"]
        shard = call(machine, *test, f"--shard={number}/2")
        shutil.copytree(shard["path"], tmp_path / "records" / shard["id"])
        if shard["failures"]:
            red = shard
    assert failed_ids(red) == ["test/test_arch.py::T::test_it"]
    assert call(builder, "report", tmp_path / "records", code=0)["conclusion"] == "failure"
    again = call(other, "repro", tmp_path / "records", "--engine=host", "--image", image, "--repeat=1", code=1)
    assert failed_ids(red)[0] in str(again["results"])

    # Every case passes here, and then the script fails.
    late = call(other, *test, "--shard=1/3", cell="-sm89", code=1)
    assert late["counts"]["passed"]
    assert "exited with code 5" in late["failures"][0]["message"]

    assert "takes no -k" in call(other, *test, "-k", "add", code=2)["reason"]
    assert "never runs on the host" in call(other, "build", "--sha=main", "--untrusted", code=2)["reason"]
    # The platform's engine is not for a record that came from elsewhere.
    replay = call(other, "repro", tmp_path / "records" / red["id"], "--dry-run", code=0)
    assert "podman run" in str(replay)
