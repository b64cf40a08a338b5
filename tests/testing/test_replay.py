"""Two machines, a real registry, and only a commit id between them."""

import json
import shutil
from pathlib import Path

import pytest

from lab import NOX, failed_ids
from torchrepro.model.plan import Step


def typed(record):
    return [{name: step[name] for name in Step.__struct_fields__} for step in record["steps"]]


def test_another_machine_replays_the_nightly_exactly(new_machine, sample, registry_server, repository):
    good, bad = sample.nights[-2:]
    ci = new_machine(sample.path, **registry_server.env, GITHUB_EVENT_NAME="schedule")
    ci.configure(registry=repository, categories={"cpu": {"critical": ["test_autograd", "test_nn"]}}, env={"OLD": "1"})
    (ci.path / "disabled.json").write_text('{"test_none (__main__.T)": ["url", []]}')
    ci.run("nightly", "--sha", good, "--categories=cpu", "--push")
    nightly = ci.run("nightly", "--categories=cpu", "--push", "--disabled-tests=disabled.json", "--json", code=1)
    original = nightly.json["runs"][1]
    del ci.env["GITHUB_EVENT_NAME"]
    manual = ci.test(bad, "--push", "-i", "test_torch")
    ci.podman(
        "push", "--quiet", f"localhost/torchrepro-sample:{good}", f"{repository}:sample_nightly_main_git{bad[:7]}"
    )

    box = new_machine(**registry_server.env)
    box.own_store()
    box.program("git", "exit 127")
    box.configure(
        registry=repository, categories={"cpu": {"critical": ["test_torch"], "timeout": 5}}, limits={"shm": "1m"}
    )
    done = box.call(*NOX, "-s", "tests-cpu", "--", *box.options, "--sha", bad[:7], "--json", code=1)
    replayed = done.json
    assert f"Replaying run {original['id']}" in done.stderr
    assert manual["id"] in done.stderr
    assert (replayed["image"], replayed["inputs"]) == (original["image"], original["inputs"])
    assert typed(replayed) == typed(original)
    assert failed_ids(replayed) == failed_ids(original) == list(sample.culprits)
    assert replayed["differences"] == []

    # What CI printed needs nothing that only CI has.
    pasted = box.call("sh", "-c", original["reproduce"].replace("scripts/nox", " ".join(NOX)) + " --json", code=1).json
    assert typed(pasted) == typed(original)

    triage = box.inspect("triage", bad[:7])
    assert ([test["id"] for test in triage["new"]], triage["against_sha"]) == (list(sample.culprits), good)
    assert box.inspect("triage", replayed["id"])["against_sha"] == good
    assert {result["verdict"] for result in box.inspect("repro", original["id"], code=1)["results"]} == {"reproduced"}
    assert "not a replay" in box.run("test", "--category=cpu", "--sha", bad, "-i", "test_torch", "--dry-run").stderr
    assert "torchrepro.kind" not in box.podman(
        "images", "--filter=label=torchrepro.kind=record", "--format={{.Labels}}"
    )


def test_only_not_found_falls_back_to_planning_afresh(machine, sample, registry_server, repository):
    machine.env |= registry_server.env
    arguments = ("test", "--category=inductor", "--sha", sample.nights[-1], "--registry")
    assert "has no inductor record" in machine.run(*arguments, repository).stderr
    assert "ConnectionRefused" in machine.run(*arguments, "127.0.0.1:1/team/torch", code=3).stderr


def test_a_push_that_fails_keeps_the_result(podman, machine, sample):
    done = machine.run(
        "test",
        "--category=inductor",
        "--sha",
        sample.nights[-1],
        "--push",
        "--registry=127.0.0.1:1/a/b",
        "--image",
        f"localhost/torchrepro-sample:{sample.nights[-1]}",
        code=3,
    )
    assert "was not pushed" in done.stderr
    assert machine.records()[0]["conclusion"] == "success"


@pytest.fixture
def strangers(podman, machine, sample, tmp_path):
    """Edit a copy of a real record, and repeat it."""
    (machine.path / "disabled.json").write_text("{}")
    record = machine.test(sample.nights[-1], "-i", "test_nn", "--disabled-tests=disabled.json", code=1)
    folder = Path(shutil.copytree(record["path"], tmp_path / "copy"))

    def repro(edit, *arguments, code):
        changed = json.loads(json.dumps(record))
        edit(changed)
        (folder / "run.json").write_text(json.dumps(changed))
        return machine.run("repro", folder, *arguments, code=code).output

    return repro


def test_a_strangers_record_gets_no_more_than_the_config_grants(strangers, machine):
    def needs(**changes):
        return lambda record: record["steps"][0]["needs"].update(changes)

    def image(**changes):
        return lambda record: record["image"].update(changes)

    base = machine.podman("inspect", "--format={{.Id}}", "docker.io/library/debian:trixie-slim")
    refused = [
        (needs(shm="host"), 2, "host's shared memory"),
        (needs(mounts=[{"volume": "cache", "target": "/x", "writable": True}]), 2, "asks to mount"),
        (needs(mounts=[{"volume": "/etc", "target": "/x"}]), 2, "damaged"),
        (needs(mounts=[{"volume": "reports", "target": "/x:U"}]), 2, "damaged"),
        (needs(mounts=[{"volume": "input", "target": "/x", "file": "../run.json"}]), 2, "damaged"),
        (needs(flags=["--privileged"]), 2, "damaged"),
        (lambda record: record["steps"][0]["env"].update({"HO*": ""}), 2, "damaged"),
        (lambda record: record["inputs"].update({"disabled-tests.json": "0"}), 2, "missing or has changed"),
        (image(id="2" * 64, repository="127.0.0.1:1/other/image"), 2, "not the configured registry"),
        (image(id=base), 3, "never pushed"),
    ]
    for edit, code, message in refused:
        assert message in strangers(edit, code=code)


def test_a_strangers_record_cannot_choose_the_engine_or_the_line_and_differences_come_first(strangers, machine):
    def edit(record):
        record["host"] |= {"engine": "host", "isolated": False, "gpus": ["H100"] * 2, "cpu_features": ["avx9000"]}
        record["steps"][0] |= {"command": "touch hit", "image": "--privileged"}

    output = strangers(edit, "--json", code=1)
    document = json.JSONDecoder().raw_decode(output)[0]
    assert document["runs"][0]["host"]["engine"] == "podman"
    assert "--privileged" not in document["runs"][0]["steps"][0]["command"]
    assert {"GPUs: 2 x H100 then, none here", "CPU features: this host lacks avx9000"} < set(document["differences"])
    assert output.index("warning: This differs") < output.index("$ podman run")


def test_a_pruned_image_says_what_to_do(strangers, machine, registry_server, repository):
    machine.env |= registry_server.env
    gone = {"id": "2" * 64, "repository": repository, "digest": "sha256:" + "3" * 64}
    output = strangers(lambda record: record["image"].update(gone), "--registry", repository, code=3)
    assert "has been removed from" in output
    assert "--image" in output


def test_a_record_is_replayed_without_its_folder(machine, sample):
    record = machine.test(sample.nights[-2], "--engine=host", "--build", "-i", "test_torch")
    stored = json.loads(Path(record["path"], "run.json").read_bytes())
    stored["inputs"]["torchrepro_progress.py"] = "0" * 64  # As an earlier release pinned it.
    (machine.path / "run.json").write_text(json.dumps(stored))
    replayed = machine.inspect("test", "--category=cpu", "--engine=host", "--replay", "./run.json")
    assert replayed["counts"] == record["counts"]


def test_only_a_record_that_covers_the_request_is_replayed_unasked(new_machine, sample, registry_server, repository):
    bad, (colleague, you) = sample.nights[-1], (new_machine(sample.path, **registry_server.env) for _ in range(2))
    files = {"sanity": ["test_torch"], "critical": ["test_nn"]}
    colleague.configure(registry=repository, categories={"cpu": files})
    you.configure(registry=repository, categories={"cpu": files})
    for words in (("-i", "test_torch"), ("--tier=sanity",), ("--env=PYTORCH_TEST_WITH_SLOW=1",), ("--shard=1/2",)):
        colleague.test(bad, "--push", *words, code=None)
    done = you.run("test", "--category=cpu", "--sha", bad, "--json", code=1)
    assert (done.json["replay_of"], "that covers the critical tier" in done.stderr) == (None, True)
