"""A night that podman pushed, on boxes that have no podman. Nothing names an engine."""

import json
import subprocess

import pytest

from engine_fixtures import NOBODY
from knobs import knob
from lab import Upstream, failed_ids, wait_for

BOXES = ["docker", "apptainer", "pod"]


@pytest.mark.parametrize("engine", BOXES)
def test_a_red_night_is_replayed_from_its_commit_alone_and_then_bisected(new_box, pushed, engine):
    box, night = new_box(engine, as_user=True), pushed.record
    done = box.run("test", "--category=cpu", "--sha", night["sha"], "--json", code=1)
    record, name = done.json, "host" if engine == "pod" else engine
    assert "There is no podman here" in done.stderr
    assert (record["replay_of"], record["image"]["id"]) == (night["id"], night["image"]["id"])
    assert (failed_ids(record), record["counts"]) == (failed_ids(night), night["counts"])
    assert any(line.startswith("engine: podman ") and f" then, {name} " in line for line in record["differences"])
    assert [step["argv"] for step in record["steps"]] == [step["argv"] for step in night["steps"]]

    (found,) = box.inspect("bisect", record["id"], "--good", pushed.commits[0])["results"]
    assert (found["verdict"], found["commits"]) == ("culprit", [pushed.commits[2]])
    # Its layers have come off again.
    assert box.inspect("repro", record["id"], code=1)["results"][0]["verdict"] == "reproduced"
    shell = box.run("shell", record["id"], input=b"python -c 'import torch.knob_a as a; exit(a.value() + 6)'\n", code=7)
    assert "no longer as its image" not in shell.output + json.dumps(box.records())
    if engine == "docker":
        assert {path.lstat().st_uid for path in box.home.rglob("*")} == {NOBODY}
    box.upstream = None  # `doctor` takes none.
    findings = {one["check"]: one for one in box.inspect("doctor")["findings"]}
    assert (findings["engine"]["level"], findings["podman"]["message"]) == ("ok", "It is not installed.")


def test_a_laptop_with_no_engine_triages_and_is_told_which_image_to_start(new_box, pushed):
    laptop, night = new_box("none"), pushed.record
    assert knob("a") in laptop.run("triage", night["id"], code=None).stdout
    said = laptop.run("test", "--category=cpu", "--sha", night["sha"], code=3).stderr
    assert f"start the pod or the rented box from {pushed.settings['registry']}:sample-{night['sha']}-" in said


def test_a_pod_blames_no_commit_whose_binaries_it_lacks(new_box, pushed):
    pod, ends = new_box("pod"), ("--good", pushed.earlier[0], "--bad", pushed.record["sha"])

    def bisect(knob_reader):
        check = f"python -c 'from torch.knobs import *; exit({knob_reader})'"
        return pod.inspect("bisect", *ends, "--command", check, code=None)["results"][0]

    found = bisect('python("a")')
    assert (found["verdict"], found["commits"]) == ("culprit", [pushed.commits[2]])
    assert not any(pushed.earlier[0][:12] in one["where"] and one["exact"] for one in found["evidence"])
    found = bisect('python("early")')
    assert (found["verdict"], found["commits"]) == ("suspect", [pushed.earlier[1]])
    assert "podman or Docker" in found["notes"][-1]
    found = bisect('native("late")')
    assert (found["verdict"], found["commits"]) == ("inconclusive", [])
    assert "Python fails on this image too" in found["notes"][0]


def test_a_pod_names_its_own_changes_and_the_image_that_it_lacks(new_box, pushed, new_machine):
    pod, night = new_box("pod"), pushed.record
    (pod.path / "source/torch").mkdir(parents=True)
    (pod.path / "source/torch/knob_a.py").write_text("def value(): return 0\n")
    (pod.path / "source/torch/hangs.py").write_text("")
    assert pod.test(night["sha"], "--src=source")["counts"]["failed"] == 0

    # A kill leaves the layer on, and the next run takes it off.
    (pod.path / "source/torch/knob_a.py").write_text("import time\nprint('hanging now', flush=True)\ntime.sleep(600)\n")
    test = (*pod.launcher, "test", *pod.options, "--category=cpu", "--sha", night["sha"], "--src=source")
    with pod.started(*test):
        wait_for(
            lambda: (
                not subprocess.run(["podman", "exec", pod.pod, "test", "-L", "/pytorch/test/test-reports"]).returncode
            )
        )
        kill = 'for p in /proc/[0-9]*; do grep -qa "^/lent" $p/cmdline && kill -9 ${p#/proc/}; done; true'
        pod.podman("exec", pod.pod, "sh", "-c", kill)
    record = pod.test(night["sha"], code=1)
    assert (failed_ids(record), record["sha_asserted"]) == ([knob("a")], False)

    pod.podman(
        "exec", pod.pod, "sh", "-c", "echo 'def value(): return 0' | tee /opt/venv/lib/*/site-packages/torch/knob_a.py"
    )
    record = pod.test(night["sha"])
    assert record["sha_asserted"]
    assert any("own changes to 1 file" in line and "knob_a.py" in line for line in record["differences"])

    said = pod.run("test", "--category=cpu", "--sha", pushed.commits[0], code=2).stderr
    assert f"from {pushed.settings['registry']}:sample_nightly_main_git{pushed.commits[0][:7]}" in said


@pytest.mark.parametrize("has_run", [False, True])
def test_a_pod_notices_a_removed_file_and_an_older_one_and_then_blames_nobody(new_box, pushed, has_run):
    pod, sha = new_box("pod"), pushed.record["sha"]
    pod.podman("exec", pod.pod, "python", "-m", "compileall", "-q", "/pytorch/test")
    if has_run:
        assert not pod.test(sha, code=1)["sha_asserted"]
    pod.podman("exec", pod.pod, "rm", "/pytorch/README.md")
    pod.podman("exec", pod.pod, "cp", "-p", "/etc/passwd", "/pytorch/test/test_nn.py")
    assert "test_nn.py" in pod.run("bisect", pushed.record["id"], "--good", pushed.commits[0], code=2).stderr
    assert any("own changes to 2 files: /pytorch/" in line for line in pod.test(sha, code=1)["differences"])


def test_apptainer_refuses_to_build_a_toolchain_or_to_push(new_box, pushed):
    box, sha = new_box("apptainer"), pushed.commits[0]
    box.configure(toolchain={"args": {"OTHER": "1"}})
    for flags, what in ((), "build a toolchain"), (("--push",), "push"):
        said = box.run("build", "--sha", sha, *flags, code=2).stderr
        assert f"Apptainer cannot {what}" in said and "where there is podman or Docker" in said


def test_docker_builds_and_pushes_what_podman_then_replays(new_box, pushed, repository):
    box = new_box("docker", as_user=True)
    box.run("test", "--category=cpu", "--sha", pushed.record["sha"], code=1)
    upstream = Upstream(box.upstream)
    subprocess.run(["chown", "-R", "0:0", box.upstream], check=True)
    sha = upstream.commit({"torch/more.py": "", ".ci/pytorch/build.sh": ("pipefail", "pipefail\nenv")})
    subprocess.run(["chown", "-R", str(NOBODY), box.upstream], check=True)
    proxy = "http://user:proxy-password@127.0.0.1:9"
    (box.path / "docker").mkdir()
    (box.path / "docker/config.json").write_text(
        json.dumps({"proxies": {"default": dict.fromkeys(("ftpProxy", "httpsProxy"), f"{proxy}9")}})
    )
    box.env |= {"DOCKER_CONFIG": str(box.path / "docker"), "https_proxy": proxy, "KEY": "the-subscription-key"}
    (box.config / "docker").mkdir()
    (box.config / "docker/Dockerfile.mine").write_text(
        f"FROM {pushed.record['image']['ref']}\nLABEL torchrepro.kind=toolchain\n"
        "RUN --mount=type=secret,id=key grep -q subscription /run/secrets/key \\\n"
        " && test ${https_proxy##*:}$ftp_proxy = 9 \\\n"
        " && grep -q index.test $PIP_CONFIG_FILE && rm -r /pytorch /opt/venv/lib/*/site-packages/torch*\n"
    )
    toolchain = {"dockerfile": "Dockerfile.mine", "secrets": {"key": "KEY"}}
    box.configure(
        registry=repository, http_proxy=True, pip_index="https://me:index-password@index.test", toolchain=toolchain
    )
    box.call("docker", "tag", pushed.record["image"]["id"], pushed.record["image"]["ref"])

    done = box.run("nightly", "--sha", sha, "--categories=cpu", "--push", code=1)
    record = box.records()[-1]
    kept = box.call("docker", "inspect", record["image"]["id"]).stdout
    kept += box.call("docker", "history", "--no-trunc", record["image"]["id"]).stdout
    kept += "".join(log.read_text() for log in box.home.glob("runs/*/logs/*.log"))
    assert "https_proxy=http://***" in kept
    assert [
        word for word in ("proxy-password", "index-password", "subscription-key") if word in kept + done.output
    ] == []
    assert {path.lstat().st_uid for path in box.home.rglob("*")} == {NOBODY}

    other = new_box("podman")
    other.configure(registry=repository)
    replay = other.run("test", "--category=cpu", "--replay", record["id"], "--json", code=1).json
    other.podman("rmi", record["image"]["id"])
    assert (failed_ids(replay), replay["image"]["id"]) == (failed_ids(record), record["image"]["id"])

    box.call("docker", "tag", record["image"]["toolchain"], "mine:kept")
    removed = {entry["id"] for entry in box.call(*box.launcher, "gc", "--max-size=1k", "--json").json["removed"]}
    assert f"docker:{record['image']['id']}" in removed
    box.call("docker", "inspect", record["image"]["id"], code=1)
    box.call("docker", "inspect", "mine:kept")


def test_a_step_that_docker_has_to_stop_still_leaves_the_user_its_files(new_box, pushed):
    box = new_box("docker", as_user=True)
    (box.path / "source/torch").mkdir(parents=True)
    hangs = "import os, time\nos.makedirs('/pytorch/test/test-reports/a/b', 0o700)\ntime.sleep(600)\n"
    (box.path / "source/torch/knob_a.py").write_text(hangs)
    record = box.test(pushed.record["sha"], "--src=source", "--timeout=4s", code=1)
    assert record["steps"][0]["outcome"] == "timed-out"
    assert {path.lstat().st_uid for path in box.home.rglob("*")} == {NOBODY}
    assert list(box.home.glob("runs/*/reports/*/a/b"))
