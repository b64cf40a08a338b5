"""A pytest tree from another repository, in real containers."""

import json
import shlex
from pathlib import Path

import pytest

from lab import TORCHREPRO, Upstream, failed_ids

TESTS = """
import json, time
from pathlib import Path
import pytest, torch

def test_config():
    assert json.loads(Path("/torchrepro/config/target.json").read_text()) == {"target": "cpu"}

def test_cache_and_summary():
    with open("/torchrepro/cache/visits", "a") as file:
        file.write("x")
    Path("/torchrepro/results/summary.md").write_text("visits: " + Path("/torchrepro/cache/visits").read_text())

def test_torch():
    assert not hasattr(torch, "broken")

def test_slow():
    time.sleep(60)

@pytest.mark.gpu
def test_left_out():
    assert False
"""


@pytest.fixture
def ops(runner, write_suite, tmp_path):
    repository = Upstream(tmp_path / "ops")
    repository.path.mkdir()
    repository.git("init", "--quiet")
    commit = repository.commit({"ops/test_ops.py": TESTS, "ops/requirements.txt": "pluggy\n"})
    repository.commit({"ops/test_ops.py": "The pinned commit is the one before."})

    def write(**changes):
        external = {"repository": str(repository.path), "commit": commit, "paths": ["ops"], "test_timeout": 1}
        external |= {"requirements": ["ops/requirements.txt"], "cache": "ops", "summaries": ["summary.md"], **changes}
        categories = {"cpu": {"markers": "not gpu", "config_files": ["target.json"]}}
        write_suite(
            runner, "ops", external=external, categories=categories, artifacts="wheels", env={"PIP_NO_INDEX": 1}
        )
        (runner.config / "suites" / "target.json").write_text('{"target": "cpu"}')

    write()
    return write


def test_a_suite_is_recorded_reported_pushed_and_replayed(
    runner, ops, sample, wheels, artifacts, registry_server, repository
):
    artifacts.files = {"wheels": list(wheels.iterdir()), "logs": [Path("/not/fetched")]}
    runner.env |= artifacts.env | registry_server.env
    sha, where = sample.nights[-2], ("--registry", repository)
    own = runner.test(sha, "-i", "test_torch")

    record = runner.test(sha, "--suite", "ops", "--artifact-run", "7", "--push", *where, code=1)
    assert record["counts"] == {"passed": 3, "failed": 1, "skipped": 0, "flaky": 0}
    assert failed_ids(record) == ["suite/ops/test_ops.py::test_slow"]
    assert "Timeout" in record["failures"][0]["message"]
    assert record["image"]["id"] != own["image"]["id"]
    assert "--suite ops" in record["reproduce"]
    assert "visits: x\n" in Path(runner.inspect("report")["markdown"]).read_text()

    # The replay needs neither the wheels nor today's config file.
    artifacts.files.clear()
    (runner.config / "suites" / "target.json").write_text("{}")
    replayed = runner.test(sha, "--suite", "ops", *where, code=1)
    assert (replayed["replay_of"], replayed["image"]["id"]) == (record["id"], record["image"]["id"])
    assert (replayed["counts"], replayed["steps"][0]["summary"]) == (record["counts"], "visits: xx")

    (result,) = runner.inspect("repro", record["id"], code=1)["results"]
    assert (result["verdict"], result["alone"]) == ("reproduced", {"runs": 1, "failures": 1})
    assert "test_ops.py" in runner.run("shell", record["id"], input=b"ls ops\n").stdout

    # The platform's own suite neither replays this one's record nor is compared with it.
    plain = runner.test(sha, *where)
    assert plain["replay_of"] is None
    assert record["id"] not in json.dumps(runner.inspect("triage", plain["id"]))

    ops(cache=None)
    assert "asks to mount 'suite-cache'" in runner.run("repro", record["id"], code=2).stderr


def test_bisect_puts_the_suite_on_each_commit(runner, ops, sample, upstream, wheels):
    runner.upstream = upstream.path
    culprit = upstream.commit({"torch/__init__.py": upstream.read("torch/__init__.py") + "broken = True\n"})
    bad = upstream.commit({"torch/b.py": ""})
    record = runner.test(bad, "--build", "--suite", "ops", "--packages", wheels, "-k", "test_torch", code=1)
    node = "ops/test_ops.py::test_torch"
    answer = runner.inspect("bisect", record["id"], "--good", sample.nights[-2], "--test", node)
    (found,) = answer["results"]
    assert (found["verdict"], found["commits"], found["command"]) == ("culprit", [culprit], f"python -m pytest {node}")
    assert "To see it, in a checkout of the test's repository:" in answer["markdown"]
    assert "hasattr" in runner.run("logs", record["id"], "--test", found["command"]).stdout
    assert "name a run" in runner.run("bisect", "--bad", bad, "--test", found["test"], code=2).stderr
    runner.call(*TORCHREPRO, *shlex.split(found["reproduce"])[1:], code=1)


def test_the_host_engine_runs_a_suite_and_leaves_no_trace_in_it(runner, ops, sample, wheels):
    host = ("--engine=host", "--suite=ops", "--build", "--packages", wheels)
    ops(summaries=[])
    record = runner.test(sample.nights[-2], *host, "-k", "test_torch or test_slow", code=1)
    assert (record["counts"]["passed"], failed_ids(record)) == (1, ["suite/ops/test_ops.py::test_slow"])
    (result,) = runner.inspect("repro", record["id"], code=1)["results"]
    assert result["verdict"] == "reproduced"
    assert not list(runner.home.glob("cache/host/roots/*/suite/**/__pycache__"))


def test_requirements_that_cannot_be_met_leave_a_record_of_an_error(runner, ops, sample):
    runner.env["GITHUB_RUN_ID"] = "8"  # As the workflow calls it.
    runner.run("nightly", "--sha", sample.nights[-2], "--suite=ops", "--categories=cpu", "--tier=critical", code=3)
    report = runner.inspect("report", "actions-8", "--suite=ops", code=3)
    assert report["conclusion"] == "error"
    assert "No matching distribution" in Path(report["markdown"]).read_text()


def test_a_value_that_is_not_stored_reaches_the_suites_pip(runner, ops, sample):
    path = runner.config / "suites/ops.yml"
    path.write_text(path.read_text().replace("PIP_NO_INDEX: 1", "PIP_NO_INDEX: not-a-switch"))
    record = runner.test(sample.nights[-2], "--suite=ops", code=3)
    assert "*** is not a valid value for no-index" in record["reason"].replace("no_index", "no-index")
