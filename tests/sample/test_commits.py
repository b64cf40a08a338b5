import re
import subprocess
from pathlib import Path

import pytest
import yaml

from torchrepro.sample import write_sample
from torchrepro.util.errors import UsageError

SUITE = yaml.safe_load((Path(__file__).parents[2] / "config/suites/sample.yml").read_text())


def git(sample, *arguments):
    return subprocess.check_output(["git", "-C", sample.path, *arguments], text=True).strip()


def failures(checkout, *names):
    """Build the checkout as it stands, and return the tests that fail in the named files."""
    (checkout.path / "build/CMakeCache.txt").unlink()  # Else it would not see a new source.
    checkout.install()
    result = checkout.run_test("-i", *names, PYTORCH_NUM_PROCESS_RETRIES="0")
    failed = set(re.findall(r"FAILED CONSISTENTLY: (\S+)", result.stdout))
    assert result.returncode == bool(failed), result.stdout
    return failed


def test_commit_ids_ignore_the_users_git_settings(sample, tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text(
        "[core]\nautocrlf = true\n[init]\ndefaultBranch = trunk\n[commit]\ngpgSign = true\n"
    )
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        patch.setenv("TZ", "Asia/Tokyo")
        patch.setenv("GIT_DEFAULT_HASH", "sha256")
        patch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
        again = write_sample(tmp_path / "new" / "sample")
    assert (again.nights, again.culprits) == (sample.nights, sample.culprits)
    assert git(again, "rev-parse", "main", "nightly") == git(sample, "rev-parse", "main", "nightly")
    assert git(again, "status", "--porcelain", "--branch") == "## main"


@pytest.mark.parametrize("name", [".", "notes.txt", "notes.txt/below"])
def test_an_occupied_path_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError):
        write_sample(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_each_nightly_has_the_tree_of_its_source(sample):
    nightlies = git(sample, "log", "--reverse", "--format=%T %s", "nightly").splitlines()
    for line, source in zip(nightlies, sample.nights, strict=True):
        tree = git(sample, "rev-parse", f"{source}^{{tree}}")
        assert re.fullmatch(rf"{tree} \d{{4}}-\d\d-\d\d nightly release \({source}\)", line)


def test_the_culprits_are_in_the_last_night_and_touch_no_test(sample):
    last_night = git(sample, "rev-list", f"{sample.nights[-2]}..{sample.nights[-1]}").split()
    assert len(last_night) == 24
    assert set(sample.culprits.values()) < set(last_night)
    changed = git(sample, "show", "--name-only", "--format=", *sample.culprits.values()).split()
    assert changed == ["torch/autograd/__init__.py", "aten/src/ATen/native/SoftMax.cpp"]


@pytest.mark.slow
def test_only_the_last_night_is_red(sample, checkout):
    categories = SUITE["categories"].values()
    names = {name for category in categories for name in category["sanity"] + category["critical"]}
    gate = Path(__file__).parents[2] / "docker/scripts/sanity_gate.py"
    (checkout.path / "test/test_gate.py").write_text(gate.read_text())
    for night in sample.nights:
        checkout.git("checkout", "--quiet", night)
        expected = set(sample.culprits) if night == sample.nights[-1] else set()
        assert failures(checkout, "test_gate", *names) == expected


@pytest.mark.parametrize("name", ["test_autograd", "test_nn"])
def test_a_culprit_breaks_its_test_and_its_revert_mends_it(sample, checkout, name):
    ((test, culprit),) = [item for item in sample.culprits.items() if item[0].startswith(f"test/{name}.py")]
    checkout.git("checkout", "--quiet", f"{culprit}^")
    assert failures(checkout, name) == set()
    checkout.git("checkout", "--quiet", culprit)
    assert failures(checkout, name) == {test}
    checkout.git("checkout", "--quiet", "main")
    checkout.git("revert", "--no-commit", culprit)
    assert failures(checkout, name) == set()


@pytest.mark.parametrize(("luck", "children"), [(0, [["rerun"], []]), (255, [[]])])
def test_the_flaky_test_always_passes_in_the_end(sample, checkout, luck, children):
    (checkout.site / "sitecustomize.py").write_text(f"import os\nos.urandom = lambda size: bytes([{luck}]) * size\n")
    result = checkout.run_test("-i", "test_dataloader")
    assert result.returncode == 0
    assert f"Running 1 items in this shard: {sample.flaky_test}\n" in result.stdout
    assert [[child.tag for child in case] for case in checkout.cases()] == children
