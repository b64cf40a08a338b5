"""Commands with --slurm, on a real cluster."""

import json
import re

from knobs import knob, other_python, python
from lab import Upstream, failed_ids
from ssh_server import HOST, serve_ssh


def results(machine, ids):
    files = (machine.home / "runs" / run / "results.jsonl" for run in ids)
    cases = (json.loads(line) for file in files for line in file.read_text().splitlines())
    return sorted((case["id"], case["status"]) for case in cases)


def calls(machine, program):
    return [line for line in (machine.path / "slurm-calls").read_text().splitlines() if line.startswith(program)]


def test_a_sharded_night_equals_an_unsharded_one_and_its_causes_are_searched_at_once(login, cluster, pushed):
    upstream, files = Upstream(login.upstream), ["test_knobs", "test_nn", "test_autograd"]
    login.configure(categories={"cpu": {"critical": files}})
    commits = [upstream.commit(x) for x in (python("b"), other_python(), python("c", "raise KeyError(3)"))]
    night = ("--slurm", "--sha", commits[-1], "--json")

    done = login.run("nightly", *night, "--categories=cpu", "--shards=3", "--investigate", code=1)
    shards = [record for record in login.records() if record["shard"]]
    assert len(shards) == 3
    assert len(set(re.findall(r"cpu \d/3: Slurm job \d+_\d runs on (n\d)", done.stderr))) > 1
    assert "has not been bisected" not in done.output
    (summed,) = (run for run in done.json["runs"] if run["category"] == "cpu")
    assert sorted(failed_ids(summed)) == [knob("a"), knob("b"), knob("c")]

    found = {one["test"]: one["commits"] for one in done.json["investigation"]["results"]}
    assert (found[knob("b")], found[knob("c")]) == ([commits[0]], [commits[2]])
    searches = cluster("squeue", "-h", "--states=all", "--array", "--name=torchrepro-search-0", "--format=%S %e")
    starts, ends = zip(*map(str.split, searches.splitlines()), strict=True)
    assert sorted(starts)[1] < min(ends)

    whole = login.run("test", *night, "--category=cpu", "--tier=nightly", "--fresh", code=1).json
    assert (whole["counts"], whole["image"]["id"]) == (summed["counts"], summed["image"]["id"])
    assert results(login, [whole["id"]]) == results(login, [shard["id"] for shard in shards])
    assert cluster.containers() == []


def test_a_job_that_is_granted_gpu_1_gets_only_that(login, cluster, pushed):
    cluster("sbatch", "--nodelist=n1", "--gres=gpu:1", "--wrap=sleep 600")
    login.env["CUDA_VISIBLE_DEVICES"] = ""  # As login nodes may have it.
    on_n1 = ("--slurm", "--sbatch=--nodelist=n1 --cpus-per-task=1")
    record = login.test(pushed.record["sha"], *on_n1, "-i", "test_cuda", category="sgpu")
    assert re.findall(r"--device \S+=(\S+)", record["steps"][-1]["command"]) == ["GPU-1abc"]
    assert record["counts"]["passed"]


def test_a_night_from_the_registry_is_replayed_and_repeated(login, pushed):
    night = pushed.record
    replay = login.test(night["sha"], "--slurm", code=1)
    assert (replay["replay_of"], failed_ids(replay)) == (night["id"], failed_ids(night))
    assert login.inspect("repro", "--slurm", code=1)["results"][0]["verdict"] == "reproduced"
    assert list((login.home / "slurm").glob("*/")) == []


def test_a_laptop_submits_through_a_login_node_and_gets_the_record(login, pushed, new_machine, tmp_path):
    laptop = new_machine(login.upstream, **pushed.env)
    laptop.configure(**pushed.settings)
    with serve_ssh(tmp_path / "ssh") as server:
        server.log_in_with({**login.env, "HOME": login.path})
        laptop.env["TORCHREPRO_SSH"] = server.command
        done = laptop.run("test", "--category=cpu", "--sha", pushed.record["sha"], "--slurm", "--on", HOST, code=1)
        replay = laptop.records()[-1]
        found = laptop.inspect("bisect", replay["id"], "--good", pushed.commits[0], "--slurm", "--on", HOST)
    assert "Submitted Slurm job" in done.stderr
    assert failed_ids(replay) == failed_ids(pushed.record)
    assert found["results"][0]["commits"] == [pushed.commits[2]]
    assert list(laptop.home.glob("runs/*/bisect.md"))


def test_shards_end_as_their_sum_does_and_leave_a_users_image_name_alone(login, cluster, pushed):
    node, name = cluster.nodes["n1"], "localhost/mine:latest"
    on_n1 = ("--slurm", "--sbatch=--nodelist=n1 --cpus-per-task=1")
    login.run("sanity", "--sha", pushed.record["sha"], *on_n1)
    node.podman("tag", pushed.record["image"]["id"], name)
    sharded = ("test", "--category=cpu", "--image", name, "--shards=2", *on_n1)
    done = login.run(*sharded, "-i", "test_knobs", "test_nn", "-k", "test_both", "--json")
    assert (done.json["conclusion"], done.json["counts"]["passed"]) == ("success", 1)
    node.podman("untag", name, name)
    assert name in login.run(*sharded, code=None).stderr.rpartition("error")[2]


def test_a_broken_build_ends_the_night_and_no_test_job_starts(login, cluster):
    sha = Upstream(login.upstream).commit({"aten/src/ATen/native/Broken.cpp": "not C++"})
    done = login.run("nightly", "--slurm", "--sha", sha, "--categories=cpu,sgpu", "--json", code=1)
    assert done.json["conclusion"] == "failure"
    assert [record["category"] for record in login.records()] == ["build"]
    assert cluster.jobs() == {}
    assert all(line.count(",") == 2 for line in calls(login, "squeue"))  # Each asks about all three jobs.


def test_what_sbatch_refuses_is_an_error_that_leaves_no_job(login, cluster, pushed):
    night = ("nightly", "--slurm", "--sha", pushed.record["sha"])
    said = login.run(*night, "--sbatch=--partition=none", code=3).stderr
    assert "nvalid partition" in said and "--sbatch=--partition=" in said
    login.configure(categories={"mgpu": {"min_gpus": 3}})  # Its job comes after others that were taken.
    assert "sbatch did not take the job" in login.run(*night, code=3).stderr
    assert "PENDING" not in cluster.jobs().values()

    assert "Slurm job test-sgpu: 1 task, 1 GPU each, after build." in login.run(*night, "--dry-run").output
    for wrong in ("--comment='x", "--array=0-1"):
        assert "--sbatch cannot" in login.run(*night, f"--sbatch={wrong}", code=2).stderr
    assert "Leave out --gpus" in login.run(*night, "--gpus=0", code=2).stderr
    login.env["PATH"] = str(pushed.programs)
    assert "Run this on a login node" in login.run(*night, code=2).stderr
