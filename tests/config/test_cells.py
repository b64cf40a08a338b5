"""A matrix as config, as workflow jobs and as nox sessions."""

import json
import re

import pytest
import yaml

from lab import NOX, ROOT, TORCHREPRO
from torchrepro.config.loader import load_config
from torchrepro.images.labels import local_ref
from torchrepro.publish.hud.jobs import job_name
from torchrepro.triage.known_failures import load_known
from torchrepro.util.errors import UsageError


@pytest.fixture
def documented(machine):
    text = re.search(r"rtx.yml\n(.*?)```", (ROOT / "docs/your-own-ci.md").read_text(), re.DOTALL)[1]
    (machine.config / "platforms/rtx.yml").write_text(text)
    return machine


def jobs(machine, platform, *options, code=0):
    where = ["--platform", platform, "--config-dir", machine.config, "--upstream", machine.upstream, "--registry=none"]
    return machine.call(*TORCHREPRO, "matrix", *where, "--json", *options, code=code).json


def test_test_cells_share_their_builds_image_and_nothing_else(documented):
    names = ("rtx-py313", "rtx-py313-sm89", "rtx-py313-sm120", "rtx-py312-sm89")
    build, ada, blackwell, other = (load_config(name, documented.config) for name in names)
    assert local_ref(build, "a") == local_ref(ada, "a") == local_ref(blackwell, "a") != local_ref(other, "a")
    assert [cell.platform.toolchain.args["PYTHON_VERSION"] for cell in (ada, other)] == ["3.13", "3.12"]
    assert (build.platform.runner, ada.platform.runner) == (("builder", "py313"), ("ada", "py313"))
    assert job_name(ada, "sgpu").endswith("-py313 / test (sgpu, sm89)")
    assert len({job_name(cell, "sgpu") for cell in (ada, blackwell, other)}) == 3

    known = {name: [{"test": "test_nn", "reason": name}] for name in ("rtx", "rtx-py313", "rtx-py313-sm89")}
    (documented.config / "known_failures.yml").write_text(yaml.safe_dump(known))
    assert [len(load_known(cell)) for cell in (ada, blackwell, other)] == [3, 2, 1]


def test_the_workflow_gets_one_commit_and_only_the_builds_that_it_needs(documented, sample):
    documented.env["GITHUB_OUTPUT"] = str(documented.path / "output")
    found = jobs(documented, "rtx", "--cells", "py313-sm120")
    written = dict(re.findall(r"(\w+)<<\w+\n(.*)\n", (documented.path / "output").read_text()))
    assert written["sha"] == sample.nights[-1]
    assert json.loads(written["builds"]) == [{"platform": "rtx-py313", "runner": ["builder", "py313"]}]
    assert [(job["shard"], job["build"]) for job in found["tests"]] == [("1/2", "rtx-py313"), ("2/2", "rtx-py313")]

    def sizes(platform, *options):
        return [len(jobs(documented, platform, "--dry-run", *options)[kind]) for kind in ("builds", "tests")]

    assert sizes("rtx", "--categories=mgpu") == [0, 0]
    assert sizes("rtx", "--categories=build-only") == [2, 0]
    assert sizes("windows") == [2, 20]
    assert sizes("windows-wheel") == [0, 20]
    assert sizes("cpu-wheel") == [0, 2]
    assert "rtx-py312-sm89" in jobs(documented, "rtx", "--cells=sm8", code=2)["reason"]


@pytest.mark.parametrize(
    ("matrix", "name", "message"),
    [
        ({"tests": {"a": {"build": {"max_jobs": 1}}}}, "sample", "Set it under matrix.builds"),
        ({"tests": {"a": {"evn": {}}}}, "sample", r"sample.yml:\d+: matrix.tests.a: unknown key 'evn'"),
        ({"builds": {"a": {"extends": "cuda"}}}, "sample", "Leave out extends"),
        ({"builds": {"a": {}, "a-b": {}}, "tests": {"b": {}}}, "sample", "sample-a-b is taken twice"),
        ({"builds": {"a" * 40: {}}}, "sample", "longer than 40"),
        ({"builds": {"py312": {}, "py313": None}}, "sample-py313", "Did you mean 'sample-py312'"),
    ],
)
def test_a_wrong_matrix_is_explained(machine, matrix, name, message):
    machine.configure(matrix=matrix)
    with pytest.raises(UsageError, match=message):
        load_config(name, machine.config)


def test_one_build_serves_two_cells_with_records_and_baselines_of_their_own(machine, sample):
    cells = {"a": {}, "b": {"categories": {"cpu": {"sanity": ["test_nn"]}}}}
    machine.configure(engine="host", default_categories=["cpu"], matrix={"builds": {"x": {}}, "tests": cells})
    where = ["--config-dir", "config", "--upstream", machine.upstream]
    sessions = ["build-sample-x", "tests-cpu-sample-x-a", "tests-cpu-sample-x-b"]
    assert re.findall(r"\S+-sample-\S+", machine.call(*NOX, "-l", "--", *where).stdout) == sessions

    options = [*where, "--tier=sanity", "--sha", sample.nights[-2]]
    machine.call(*NOX, "-s", *sessions, "--", *options)
    build, a, b = machine.records()
    assert [record["platform"] for record in (build, a, b)] == ["sample-x", "sample-x-a", "sample-x-b"]
    assert build["image"]["id"] == a["image"]["id"] == b["image"]["id"]
    assert [record["steps"][0]["test"] for record in (a, b)] == ["test_torch", "test_nn"]
    ambiguous = machine.call(*TORCHREPRO, "triage", "--category=cpu", *where, code=2)
    assert "Choose one with --platform" in ambiguous.stderr

    machine.call(*NOX, "-s", *sessions[:2], "--", *options, "--sha", sample.nights[-1])
    triage = machine.call(*TORCHREPRO, "triage", "--json", *where).stdout
    assert a["id"] in triage
    assert b["id"] not in triage
