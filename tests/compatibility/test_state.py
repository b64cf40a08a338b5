"""A release makes runs, pushes them and leaves a bisection half done. Today's code takes over."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from crcr_server import serve_crcr
from lab import TORCHREPRO, Machine, Upstream, failed_ids, outcomes

BROKEN = "test/test_nn.py::TestNN::test_softmax_large_logits"
GC_ESTIMATE = ("gc", "--max-size=1k", "--dry-run", "--json")


def write_history(release, machine):
    """Five commits on the release's sample, of which the last breaks a test. Returns the first and the last."""
    sample = machine.call(release.torchrepro, "sample", machine.upstream, "--json").json
    upstream = Upstream(machine.upstream)
    upstream.git("reset", "--quiet", "--hard", sample["nights"][-2])

    def commit():
        """All edit one kernel, so that none is a likelier culprit, and at random, so that no stored image fits."""
        kernel = "aten/src/ATen/native/SoftMax.cpp"
        return upstream.commit({kernel: f"{upstream.read(kernel)}int other_{os.urandom(8).hex()};\n"})

    good, *_ = [commit() for _ in range(4)]
    upstream.git("cherry-pick", "--no-commit", sample["culprits"][BROKEN])
    return good, commit()


@pytest.fixture(scope="module")
def old(release, registry_server, tmp_path_factory):
    """The machine on which the release ran, with the documents that it printed."""
    folder, repository = tmp_path_factory.mktemp("upgrade"), f"{registry_server.address}/test/release-{release.commit}"
    machine = Machine(folder / "machine", folder / "upstream", registry_server.env)
    machine.configure(registry=repository, categories={"cpu": {"critical": ["test_nn", "test_autograd"]}})
    good, bad = write_history(release, machine)

    def run(command, *arguments, code=0):
        return machine.call(release.torchrepro, command, *machine.options, *arguments, "--json", code=code).json

    try:
        machine.env["GITHUB_EVENT_NAME"] = "schedule"
        green = run("nightly", "--sha", good, "--categories=cpu", "--push")
        red = run("nightly", "--sha", bad, "--categories=cpu", "--push", code=1)
        del machine.env["GITHUB_EVENT_NAME"]
        night = red["runs"][1]
        bisect = ("bisect", "--good", good, "--bad", bad, "--test", BROKEN)
        yield SimpleNamespace(
            machine=machine,
            repository=repository,
            green=green["runs"][1],
            red=night,
            triage=run("triage", night["id"]),
            report=run("report", night["id"]),
            repro=run("repro", night["id"], "--repeat=1", code=1),
            filtered=run("test", "--category=cpu", "--sha", bad, "-i", "test_nn", "-k", "not large_logits"),
            select=run("select", "--sha", bad, "--category=cpu", "--shards=2"),
            shard=run("test", "--category=cpu", "--sha", bad, "--shard=1/2", code=None),
            bisect_command=bisect,
            bisect=run(*bisect, "--max-compiles=1"),
            gc=machine.call(release.torchrepro, *GC_ESTIMATE).json,
        )
    finally:
        machine.clean_up()


def keys(value, path=""):
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in (f"{path}.{name}", *keys(inner, f"{path}.{name}"))}
    return {key for inner in value for key in keys(inner, f"{path}[]")} if isinstance(value, list) else set()


def assert_has_keys_of(released, document):
    assert keys(released) - keys(document) == set()


def commands(record):
    return [(step["name"], step["argv"], step["env"]) for step in record["steps"]]


def test_its_runs_are_listed(old):
    listed = old.machine.call(*TORCHREPRO, "runs", "--limit=100", "--json").json["runs"]
    conclusions = {run["id"]: run["conclusion"] for run in listed}
    for record in (old.green, old.red, old.filtered, old.shard):
        assert conclusions[record["id"]] == record["conclusion"]


def test_its_red_night_is_triaged_against_its_green_one(old):
    triage = old.machine.inspect("triage", old.red["id"])
    assert ([test["id"] for test in triage["new"]], triage["against"]) == ([BROKEN], old.green["id"])
    assert_has_keys_of(old.triage, triage)


def test_its_red_night_is_reported(old):
    report = old.machine.inspect("report", old.red["id"], "--output=report")
    assert report["conclusion"] == "failure"
    assert any("test_softmax_large_logits" in page.read_text() for page in old.machine.path.glob("report/*.html"))
    assert_has_keys_of(old.report, report)


def test_its_filtered_pass_does_not_stand_for_the_commit(old):
    assert (old.filtered["conclusion"], old.filtered["sha"]) == ("success", old.red["sha"])
    assert old.machine.inspect("report", old.red["sha"])["conclusion"] == "failure"


def test_its_failure_is_reproduced(old):
    repro = old.machine.inspect("repro", old.red["id"], "--repeat=1", code=1)
    assert [(result["test"], result["verdict"]) for result in repro["results"]] == [(BROKEN, "reproduced")]
    assert_has_keys_of(old.repro, repro)


@pytest.mark.parametrize(("name", "code"), [("red", 1), ("filtered", 0)])
def test_its_runs_replay(old, name, code):
    record = getattr(old, name)
    replay = old.machine.inspect("test", "--category=cpu", "--replay", record["id"], code=code)
    assert (commands(replay), replay["image"]["id"]) == (commands(record), record["image"]["id"])
    assert (replay["counts"], replay["filtered"]) == (record["counts"], record["filtered"])
    assert_has_keys_of(record | {"request": None} if "request" in record else record, replay)  # Another was typed.


def test_its_plan_gets_the_other_shard(old):
    assert old.machine.inspect("report", old.shard["id"], code=3)["conclusion"] == "error"
    plan = old.select["plans"]["cpu"]["id"]
    second = old.machine.test(old.red["sha"], "--shard=2/2", "--plan", plan, code=None)
    assert sorted([*outcomes(old.shard), *outcomes(second)]) == ["test_autograd", "test_nn"]
    assert old.machine.inspect("report", old.shard["id"])["conclusion"] == "failure"


def test_another_machine_replays_it_from_the_registry_alone_and_frees_the_disk(old, new_machine, registry_server):
    box = new_machine(**registry_server.env)
    box.own_store()
    box.program("git", "exit 127")
    box.configure(registry=old.repository)
    replay = box.test(old.red["sha"][:7], code=1)
    image = old.red["image"] | {"torch": None}  # Those releases had no --torch.
    assert (commands(replay), replay["image"], failed_ids(replay)) == (commands(old.red), image, [BROKEN])
    assert box.inspect("triage", old.red["id"])["against"] == old.green["id"]

    # Only here is the image store the test's own, so that gc may remove things.
    copy = shutil.copytree(old.green["path"], box.home / "runs" / old.green["id"])
    box.call(*TORCHREPRO, "gc", "--max-size=1k", "--results")
    assert (copy.exists(), box.podman("images", "--quiet")) == (False, "")


def test_its_bisection_is_kept_by_gc_and_resumed(old):
    machine = old.machine
    (half,) = old.bisect["results"]
    assert (half["verdict"] != "culprit", old.bisect["out_of_budget"], old.bisect["compiles"]) == (True, True, 1)
    (compiled,) = {entry["image"] for entry in journal(machine, "builds")}
    gc = machine.call(*TORCHREPRO, *GC_ESTIMATE).json
    assert ["bisect" in item["reason"] for item in gc["kept"] if item["id"] == compiled] == [True]
    assert_has_keys_of(old.gc, gc)

    before = journal(machine, "tests")
    done = machine.inspect(*old.bisect_command)
    (result,) = done["results"]
    assert (result["verdict"], result["commits"], done["compiles"]) == ("culprit", [old.red["sha"]], 1)
    # The release compiled the middle commit. It is not the culprit's parent, so its stored verdict has to do.
    after = journal(machine, "tests")
    assert (after[: len(before)], len(after)) == (before, len(before) + done["probes"])
    assert compiled in {entry["key"] for entry in before} - {entry["key"] for entry in after[len(before) :]}
    assert_has_keys_of(old.bisect, done)


def journal(machine, kind):
    (path,) = machine.home.glob(f"bisect/{kind}-*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def test_the_other_commands_print_their_released_keys(release, old, new_machine):
    upstream, sha = old.machine.upstream, old.red["sha"]
    where = ["--platform=sample", "--upstream", upstream, "--registry=none"]
    job = {"RUN_ID": "7", "WORKFLOW": "CI", "SERVER_URL": "https://example.invalid", "REPOSITORY": "us/ci"}
    documents = []
    for program in ([release.torchrepro], TORCHREPRO):
        with serve_crcr() as crcr:
            machine = new_machine(**crcr.env, **{f"GITHUB_{name}": value for name, value in job.items()})
            crcr.dispatched.add("one")
            event = {"event_type": "pull_request", "delivery_id": "one", "payload": {"action": "opened"}}
            event |= {"relay": {"source_repo": "a/b"}, "result": {"status": "completed", "conclusion": "success"}}
            (machine.path / "event.json").write_text(json.dumps({"client_payload": event}))
            machine.env |= {"GITHUB_EVENT_NAME": "repository_dispatch", "GITHUB_EVENT_PATH": "event.json"}
            lines = [
                ["sample", "upstream"],
                ["build", *where, "--sha", sha],
                ["select", *where, "--sha", sha, "--category=cpu", "--shards=2"],
                ["select", *where, "--sha", sha, "--category=cpu", "--base", old.green["sha"]],
                ["sanity", *where, "--sha", sha],
                ["nightly", *where, "--sha", sha, "--categories=cpu", "--tier=sanity"],
                ["matrix", *where, "--sha", sha],
                ["bisect", *where, *old.bisect_command[1:], "--dry-run"],
                ["announce", "--platform=sample"],
                ["finish", *where],
                ["receive"],
                ["runs"],
                ["doctor", "--platform=sample"],
            ]
            printed = [{line[0]: machine.call(*program, *line, "--json").json} for line in lines]
            documents.append([*printed, {"error": machine.call(*program, "test", "--json", code=2).json}])
    assert_has_keys_of(*documents)
