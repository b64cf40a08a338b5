"""The bisections in which the container is the point: toolchains, GPUs and kills."""

import json

from knobs import answers, before_build, knob, native, other_native, other_python, python
from lab import TORCHREPRO, wait_for

PIN = ".ci/docker/ci_commit_pins/triton.txt"


def compiles(machine):
    """The finished ones of all bisections, apart from the builds of ends with no image."""
    steps = [step for record in machine.records() if record["category"] == "bisect" for step in record["steps"]]
    return [step for step in steps if (step["kind"], step["outcome"]) == ("compile", "passed")]


def test_a_new_triton_is_an_environment_change(contained, sample):
    machine = contained.machine
    ours = machine.podman(
        "inspect", '--format={{index .Labels "torchrepro.toolchain"}}', f"torchrepro-sample:{sample.nights[-2]}"
    )
    (machine.config / "docker").mkdir()
    (machine.config / "docker/Dockerfile.triton").write_text(
        f"FROM {ours}\nCOPY commit/{PIN} /pin\n"
        "RUN cd /opt/venv/lib/*/site-packages && mkdir triton.dist-info"
        ' && printf "Name: triton\\nVersion: $(cat /pin)\\n" > triton.dist-info/METADATA\n'
    )
    machine.configure(toolchain={"dockerfile": "Dockerfile.triton"})
    uses_it = python("a", "import importlib.metadata as m; return m.version('triton') == '3.6'")
    commits = contained.history(uses_it | {PIN: "3.5"}, other_python(), {PIN: "3.6"}, other_python())[1:]
    done = contained.bisect(commits, knob("a"))
    assert (answers(done, commits), done.json["compiles"]) == ([("environment", [2])], 0)
    assert done.json["results"][0]["packages"] == [{"name": "pip:triton", "before": "3.5", "after": "3.6"}]
    assert "pip:triton: 3.5 -> 3.6" in done.json["markdown"]


def test_builds_for_one_gpu_count_only_for_a_test_that_still_fails_on_them(contained, stand_in_gpus):
    machine, every = contained.machine, "8.0;9.0"
    listing = "echo 'GPU 0: NVIDIA H100 (UUID: GPU-0abc)'"
    machine.program("nvidia-smi", f'case "$1" in *compute_cap*) echo 9.0;; *) {listing};; esac')
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working}, build={"env": {"TORCH_CUDA_ARCH_LIST": every}})
    ((path, source),) = native("b").items()
    generate = before_build(f"[[ $TORCH_CUDA_ARCH_LIST != *8.0* ]] || echo '{source}' > {path}")
    commits = contained.history(native("a") | generate, other_native())
    done = contained.bisect(commits, knob("a"), knob("b"), "--category=sgpu", "--native-arch")
    assert (answers(done, commits), done.json["compiles"]) == ([("culprit", [1])] * 2, 2)
    assert [step["env"]["TORCH_CUDA_ARCH_LIST"] for step in compiles(machine)] == ["9.0", "9.0", every]
    assert done.stderr.index(f"Compiling {commits[2][:12]}") < done.stderr.index(f"Compiling {commits[1][:12]}")
    assert "gpu-count" in [step["kind"] for record in machine.records() for step in record["steps"]]
    for result in done.json["results"]:
        assert [seen["failed"] > 0 for seen in result["evidence"] if "compiled" in seen["where"]] == [True]


def test_a_kill_is_the_failure_only_under_the_users_own_memory_limit(contained):
    machine, limit = contained.machine, "--memory=256m"
    hog = python("a", "return len(b'x' * 2**29) and 0") | python("b", "os.kill(os.getpid(), 15)")
    commits = contained.history(other_python(), hog, other_python())
    check = "--command=python -c 'from torch.knobs import python; python(\"{}\")'"
    run = machine.test(commits[-1], "--build", "-i", "test_knobs", "-k", "test_a")["id"]
    for done in (
        contained.bisect(commits, knob("a"), limit),
        contained.bisect(commits, check.format("a"), limit),
        machine.run("bisect", run, "--good", commits[0], "--test", knob("a"), limit, "--json"),
    ):
        assert answers(done, commits) == [("culprit", [2])]
        assert "out of memory (the limit is 256.0 MiB)" in done.json["markdown"]
    assert f"--memory {2**28}" in done.json["results"][0]["reproduce"]
    assert "SIGTERM" in contained.bisect(commits, check.format("b"), limit, code=3).json["reason"]

    machine.configure(limits={"memory": "256m"})
    for what in (knob("a"), check.format("a")):
        assert "SIGKILL" in contained.bisect(commits, what, code=3).json["reason"]


def test_a_kill_at_each_stage_loses_nothing(contained):
    machine = contained.machine
    commits = contained.history(other_native(), python("a"), other_native())

    def ledgers(kind):
        return [path.read_bytes() for path in machine.home.glob(f"bisect/{kind}-*.jsonl") if path.stat().st_size]

    def last_step():
        return (
            [step for record in machine.records() if record["category"] == "bisect" for step in record["steps"]] or [{}]
        )[-1]

    stages = {
        "ends": lambda: ledgers("tests"),
        "crossing": lambda: b"+" in ledgers("tests")[0],
        "compile": lambda: last_step().get("kind") == "compile",
        "confirmation": lambda: ledgers("builds"),
    }
    for stage, has_begun in stages.items():
        assert not has_begun(), stage
        with machine.started(*TORCHREPRO, "bisect", *machine.options, *contained.arguments(commits, knob("a"))) as job:
            wait_for(has_begun, 180)
            job.kill()
            assert job.wait() == -9, stage
    (hold,) = machine.home.glob("holds/*.json")
    assert json.loads(ledgers("builds")[0])["image"] in json.loads(hold.read_bytes())

    done = contained.bisect(commits, knob("a"))
    assert (answers(done, commits), done.json["compiles"]) == ([("culprit", [2])], 0)
    assert len(compiles(machine)) == 1
    assert sorted(record["sha"] for record in machine.records() if record["category"] == "build") == sorted(
        commits[::3]
    )
    assert [machine.containers(record) for record in machine.records() if record["steps"]] == [[]] * len(
        machine.records()
    )
    assert not hold.exists()
    again = contained.bisect(commits, knob("a")).json
    assert (again["results"][0]["commits"], again["compiles"]) == ([commits[2]], 0)


def test_a_memory_limit_that_is_meant_for_the_check_does_not_kill_the_compiler(contained):
    commits = contained.history(other_native(), native("a"))
    done = contained.bisect(commits, knob("a"), "--memory=100m")
    assert answers(done, commits) == [("culprit", [2])]
    steps = [step for record in contained.machine.records() for step in record["steps"]]
    limits = {step["kind"]: step["needs"]["memory"] for step in steps}
    assert (limits["tests"], limits["compile"]) == (100 * 2**20, None)
