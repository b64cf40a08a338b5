"""Two real nights, PyTorch 2.6.0 and then 2.7.1, from the tests to the site and through gc."""

import re
import zipfile

import pytest
import yaml

from acceptance import real_pytorch
from lab import TORCHREPRO, failed_ids

# Every spelling of one of these keeps its first word.
SECRETS = {"DATASET": "Qz7wolfram&<x>'y", "GH_PAT": "Jk4tantalum/+=\\z"}
TALKATIVE = """
import os
from torch.testing._internal.common_utils import TestCase, run_tests

class TestTalkative(TestCase):
    def test_quotes_its_logins(self):
        logins = {name: os.environ[name] for name in ("DATASET", "GH_PAT")}
        print(*logins.values())
        raise PermissionError(f"refused {logins!r}, of lengths {[len(value) for value in logins.values()]}")

if __name__ == "__main__":
    run_tests()
"""
TALKER = "test/test_talkative.py::TestTalkative::test_quotes_its_logins"


@pytest.fixture(scope="module")
def next_night(pytorch):
    return real_pytorch.prepare_next(pytorch)


@pytest.fixture
def box(new_machine, next_night):
    machine = new_machine(GH_PAT=SECRETS["GH_PAT"])
    platform = {
        "extends": "cpu",
        "upstream": str(next_night.upstream),
        "registry": "none",
        "env": {"DATASET": SECRETS["DATASET"]},
        "secrets": {"tests": ["GH_PAT"]},
        "categories": {"cpu": {"critical": ["test_numpy_interop", "test_talkative"]}},
    }
    (machine.config / "platforms/real.yml").write_text(yaml.safe_dump(platform))
    return machine


def run_tests(box, image, sha, *more, code):
    where = ("--platform=real", "--config-dir", box.config, "--image", image, "--sha", sha)
    return box.call(*TORCHREPRO, "test", "--category=cpu", *where, *more, "--json", code=code)


def test_two_nights_keep_their_results_and_no_secret(box, pytorch, next_night):
    def talkative(night):
        return real_pytorch.with_files(night.image, {"/pytorch/test/test_talkative.py": TALKATIVE})

    printed = [run_tests(box, talkative(night), night.sha, code=1) for night in (pytorch, next_night)]
    first, second = (done.json for done in printed)
    (real,) = set(failed_ids(first)) - {TALKER}
    assert real.startswith("test/test_numpy_interop.py::")
    assert set(failed_ids(second)) == {real, TALKER}
    (quoted,) = (failure["message"] for failure in second["failures"] if failure["id"] == TALKER)
    assert f"of lengths {[len(value) for value in SECRETS.values()]}" in quoted  # It did get them.

    def bare(*command):
        printed.append(box.call(*TORCHREPRO, *command))
        return printed[-1]

    def assert_failing_since_the_first_night():
        triage = bare("triage", "--json").json
        assert (triage["against"], triage["new"]) == (first["id"], [])
        assert {test["id"] for test in triage["still_failing"]} == {real, TALKER}
        assert {test["id"]: test["failing_since"] for test in bare("history", "--json").json["tests"]}[
            real
        ] == pytorch.sha
        assert bare("report", "--output=report", "--json").json["conclusion"] == "failure"
        bare("history", "--output=site")
        assert real.rpartition("::")[2] in "".join(page.read_text() for page in box.path.glob("site/**/*.html"))

    def assert_no_secret():
        files = [path for name in ("home", "report", "site") for path in (box.path / name).rglob("*") if path.is_file()]
        texts = {str(path): path.read_bytes() for path in files}
        for path in filter(zipfile.is_zipfile, files):
            with zipfile.ZipFile(path) as archive:
                texts |= {f"{path}/{name}": archive.read(name) for name in archive.namelist()}
        texts |= {f"output {number}": done.output.encode() for number, done in enumerate(printed)}
        assert [name for name, text in texts.items() if re.search(b"Qz7wolfram|Jk4tantalum", text)] == []

    assert_failing_since_the_first_night()
    assert_no_secret()
    logs = list(box.home.glob("runs/*/logs/*"))
    box.own_store()  # gc is real, and must not reach the developer's images.
    bare("gc", "--older-than=1s")
    assert logs and not any(log.exists() for log in logs)
    assert_failing_since_the_first_night()
    assert_no_secret()


@pytest.mark.parametrize(
    ("package", "error"),
    [("setuptools>=82", "No module named 'pkg_resources'"), ("pytest>=9.2", "INTERNALERROR|pytest")],
)
def test_a_runner_that_cannot_start_is_named_as_that(box, next_night, package, error):
    image = real_pytorch.with_package(next_night.image, package)
    record = run_tests(box, image, next_night.sha, "-i", "test_numpy_interop", "test_complex", code=3).json
    assert record["reason"].startswith("The runner did not start")
    assert re.search(error, record["reason"])
    assert (record["conclusion"], record["counts"]["failed"], record["failures"]) == ("error", 0, [])
    triage = box.call(*TORCHREPRO, "triage", code=None).output
    assert "The runner did not start" in triage
    assert "uspect" not in triage


def test_a_gpu_that_only_nvidia_smi_sees_is_an_error(box, pytorch, stand_in_gpus):
    box.show_gpus(1)
    platform = {"extends": "real", "gpu": {"vendor": "nvidia", "cdi_kind": stand_in_gpus.working}}
    (box.config / "platforms/gpu.yml").write_text(yaml.safe_dump(platform))
    where = ("--platform=gpu", "--config-dir", box.config, "--image", pytorch.image, "--sha", pytorch.sha)
    record = box.call(*TORCHREPRO, "test", "--category=sgpu", *where, "-i", "test_dlpack", "--json", code=3).json
    assert (record["conclusion"], record["counts"]["passed"]) == ("error", 0)
    assert [step["kind"] for step in record["steps"] if step["started"]] == ["gpu-count"]
    assert "GPU" in record["reason"]
