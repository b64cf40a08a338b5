import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from lab import TORCHREPRO, outcomes, serve_registry, wait_for
from torchrepro.config.schema import Build
from torchrepro.images.compile import parallel_jobs

NATIVE = "aten/src/ATen/native/Extra.cpp"
# Each worker has its own, as one looks for it in every command line while another hands it to grep.
SECRET = f"s3cret-activation-key-{os.getpid()}"


@pytest.fixture
def builder(podman, new_machine, upstream):
    return new_machine(upstream.path)


def build(machine, sha, *arguments, code=0):
    return machine.run("build", "--sha", sha, "--json", *arguments, code=code).json


def test_builds_are_incremental_cached_and_clean_on_request(builder, upstream):
    first = upstream.commit({NATIVE: 'extern "C" int extra() { return 1; }\n'})
    second = upstream.commit({NATIVE: ("1", "2")})
    cold = build(builder, first)
    assert cold["compiler_cache"]["misses"] > 3
    assert "toolchain" not in outcomes(cold)
    assert build(builder, second)["compiler_cache"] == {"hits": 0, "misses": 1}
    back = builder.run("build", "--sha", upstream.commit({NATIVE: ("2", "1")}))
    assert "Compiler cache: 100% hit rate (1 of 1)" in back.stdout
    assert build(builder, first)["image"] == cold["image"]
    clean = build(builder, first, "--no-cache")
    assert clean["compiler_cache"] is None
    assert Path(clean["path"], "logs/001-compile.log").read_text().count(".cpp") >= cold["compiler_cache"]["misses"]


def test_the_image_has_sources_without_history_and_says_what_it_is(builder, upstream):
    sha = upstream.commit()
    image = build(builder, sha)["image"]
    files = builder.podman("run", "--rm", image["ref"], "ls", "-A", "/pytorch").split()
    assert "test" in files
    assert not {".git", "build"} & set(files)
    labels = builder.podman("inspect", "--format={{.Labels}}", image["ref"])
    assert all(
        text in labels for text in (f"commit:{sha}", f"toolchain:{image['toolchain']}", "deb:ccache=", "pip:torch=")
    )


def test_a_failed_compile_is_a_failure_and_tags_nothing(builder, upstream):
    record = build(builder, upstream.commit({NATIVE: "this is not C++\n"}), code=1)
    assert "Extra.cpp:1:1: error" in record["reason"]
    builder.call("podman", "image", "exists", record["image"]["ref"], code=1)


def test_an_image_that_fails_its_checks_is_not_tagged(builder, upstream):
    builder.configure(build={"expect": {"cuda": "13.0"}})
    record = build(builder, upstream.commit(), code=1)
    assert "torch.version.cuda is None, not 13.0" in record["reason"]
    builder.call("podman", "image", "exists", record["image"]["ref"], code=1)
    builder.call("podman", "image", "exists", record["steps"][-1]["image"], code=1)


def test_submodules_come_and_go(builder, upstream, sample):
    before = upstream.git("rev-parse", "HEAD")
    upstream.git("submodule", "--quiet", "add", sample.path, "third_party/library")
    with_it = upstream.commit()
    upstream.git("checkout", "--quiet", "-b", "other", before)
    upstream.git("clean", "-ffdq")
    without = upstream.commit()
    for sha, code in ((with_it, 0), (without, 1)):
        image = build(builder, sha)["image"]["id"]
        builder.call(
            "podman", "run", "--rm", image, "test", "-e", "/pytorch/third_party/library/version.txt", code=code
        )


def test_two_jobs_on_one_host_share_caches_safely(builder, upstream):
    commits = [upstream.commit({NATIVE: f'extern "C" int extra() {{ return {n}; }}\n'}) for n in (1, 2)]
    command = (*TORCHREPRO, "test", "--category=inductor", "--build", *builder.options, "--sha")
    with builder.started(*command, commits[0]) as one, builder.started(*command, commits[1]) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert sorted(record["sha"] for record in builder.records()) == sorted(commits * 2)
    assert "Waiting for another job" in (builder.path / "output.txt").read_text()


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_failed_or_cancelled_build_leaves_no_secret_anywhere(builder, upstream, cancelled):
    (builder.config / "docker").mkdir()
    marker = os.urandom(4).hex()
    (builder.config / "docker/Dockerfile.leaky").write_text(
        "FROM docker.io/library/debian:trixie-slim\n"
        f"RUN --mount=type=secret,id=key echo {marker} $(cat /run/secrets/key)"
        f" && sleep {600 if cancelled else 2} && false\n"
    )
    builder.configure(toolchain={"dockerfile": "Dockerfile.leaky", "secrets": {"key": "RHEL_KEY"}})
    builder.env |= {"RHEL_KEY": SECRET, "TMPDIR": str(builder.path)}
    with builder.started(*TORCHREPRO, "build", *builder.options, "--sha", upstream.commit()) as process:
        builder.wait_for_log(f"{marker} ***".encode())
        assert not [p for p in psutil.process_iter(["cmdline"]) if SECRET in " ".join(p.info["cmdline"] or [])]
        if cancelled:
            process.terminate()
        assert process.wait(7 if cancelled else None) == (143 if cancelled else 3)
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or [])]
    assert subprocess.run(["grep", "-rlF", SECRET, builder.path, "/dev/shm"], capture_output=True).stdout == b""


def test_push_logs_in_for_the_call_and_another_machine_pulls(builder, upstream, new_machine, tmp_path):
    subprocess.run(["htpasswd", "-Bbc", tmp_path / "passwords", "robot", SECRET], check=True, capture_output=True)
    with serve_registry(tmp_path, tmp_path / "passwords") as server:
        repository, sha = f"{server.address}/team/pytorch", upstream.commit()
        builder.env |= server.env
        builder.configure(registry=repository)
        assert "QUAY_USERNAME" in builder.run("test", "--category=cpu", "--sha", sha, code=3).stderr
        login = {"QUAY_USERNAME": "robot", "QUAY_PASSWORD": SECRET}
        builder.env |= login
        image = build(builder, sha, "--push")["image"]
        tags = server.tags(repository, ("robot", SECRET))
        assert {f"sample_nightly_main_git{sha[:7]}", f"sample-{sha}-{image['id'][:12]}"} < set(tags)
        assert len([tag for tag in tags if tag.startswith("toolchain-")]) == 2
        assert subprocess.run(["grep", "-rlF", SECRET, builder.path], capture_output=True).stdout == b""

        builder.podman("rmi", "--no-prune", image["ref"])
        other = new_machine(**server.env, **login)
        other.program("git", "exit 127")
        pulled = other.test(sha[:9], "--registry", repository, category="inductor")
        assert pulled["image"]["id"] == image["id"]
        assert pulled["image"]["digest"] == image["digest"]


def test_a_cancelled_compile_leaves_no_container_and_the_next_build_works(builder, upstream):
    slow = upstream.commit({".ci/pytorch/build.sh": "echo compiling slowly; sleep 600\n"})
    with builder.started(*TORCHREPRO, "build", *builder.options, "--sha", slow):
        builder.wait_for_log(b"compiling slowly")
    record = wait_for(builder.records)[0]
    assert (record["conclusion"], builder.containers(record)) == ("cancelled", [])
    upstream.git("revert", "--no-edit", "HEAD")
    assert build(builder, "main")["conclusion"] == "success"


@pytest.mark.parametrize(("cpus", "gib", "jobs"), [(128, 1024, 56), (16, 1024, 16), (64, 30, 10), (4, 1, 1)])
def test_parallel_jobs_fit_cores_and_memory(cpus, gib, jobs):
    assert parallel_jobs(Build(), cpus, gib * 2**30) == jobs


def test_a_toolchain_build_is_repeated_when_another_job_removes_an_image_under_it(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    error = "Error: checking if cached image exists from a previous build: getting top layer info: layer not known"
    once = f'[ "$1" = build ] && mkdir {machine.path}/failed 2>/dev/null && {{ echo "{error}"; exit 125; }}'
    machine.program("podman", f'{once}\nexec {shutil.which("podman")} "$@"')
    machine.configure(toolchain={"args": {"UNUSED": os.urandom(4).hex()}})  # A new recipe whose steps are all cached.
    toolchain, *_ = machine.inspect("build", "--sha", upstream.commit())["steps"]
    machine.podman("untag", toolchain["image"], toolchain["image"])
    assert (toolchain["outcome"], (machine.path / "failed").exists()) == ("passed", True)
