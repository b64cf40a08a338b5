"""GPU categories on the sample, with stand-in GPUs that real podman passes into the container."""

import re

import pytest

from lab import outcomes


@pytest.fixture
def gpu_machine(machine, stand_in_gpus):
    machine.show_gpus(2)
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working})
    return machine


def devices(record):
    words = record["steps"][1]["command"].split()
    return [words[at + 1].rpartition("=")[2] for at, word in enumerate(words) if word == "--device"]


def test_sgpu_gets_one_gpu_and_runs_only_its_variants(gpu_machine, sample):
    record = gpu_machine.test(sample.nights[-1], category="sgpu")
    assert set(outcomes(record).values()) == {"passed"}
    assert (devices(record), record["host"]["gpus"]) == (["GPU-0abc"], ["NVIDIA H100"])
    results = (gpu_machine.home / "runs" / record["id"] / "results.jsonl").read_text()
    assert "CUDA::" in results
    assert "CPU::" not in results


def test_mgpu_gets_all_gpus_and_keeps_backends_apart(gpu_machine, sample):
    record = gpu_machine.test(sample.nights[-1], category="mgpu")
    assert devices(record) == ["GPU-0abc", "GPU-1abc"]
    assert '"variant":"nccl-init-file"' in (gpu_machine.home / "runs" / record["id"] / "results.jsonl").read_text()


def test_the_choice_of_gpus_is_honoured(gpu_machine, sample):
    sha = sample.nights[-1]
    assert devices(gpu_machine.test(sha, "--gpus=1", "-i", "test_cuda", category="sgpu")) == ["GPU-1abc"]
    gpu_machine.env["CUDA_VISIBLE_DEVICES"] = "1"
    record = gpu_machine.test(sha, category="mgpu", code=4)
    assert "need 2 GPUs, and this host has 1" in record["reason"]
    assert "CUDA_VISIBLE_DEVICES" in record["reason"]


def test_a_job_that_sees_one_of_the_hosts_gpus_gets_that_one(gpu_machine, sample):
    """As under Slurm, it is the job's GPU 0 and all that the job has, but the host's GPU 1."""
    gpu_machine.program("nvidia-smi", "echo 'GPU 0: NVIDIA H100 (UUID: GPU-1abc)'")
    gpu_machine.env["CUDA_VISIBLE_DEVICES"] = "0"
    done = gpu_machine.run("shell", "--sha", sample.nights[-1], "--category=sgpu", input=b"ls /dev/nvidia*")
    assert re.findall(r"/dev/nvidia\d", done.stdout) == ["/dev/nvidia1"]


def test_a_run_gets_one_mig_instance(gpu_machine, stand_in_gpus, sample):
    instances = "".join(f"\n  MIG 3g.40gb     Device  {at}: (UUID: MIG-{at}abc)" for at in range(2))
    gpu_machine.program("nvidia-smi", f"echo 'GPU 0: NVIDIA H100 (UUID: GPU-0abc){instances}'")
    gpu_machine.configure(gpu={"cdi_kind": stand_in_gpus.divided})
    record = gpu_machine.test(sample.nights[-1], "--jobs=2", "-i", "test_cuda", category="sgpu")
    assert (devices(record), record["host"]["gpus"]) == (["MIG-0abc"], ["NVIDIA H100 MIG 3g.40gb"])
    assert "one MIG instance" in gpu_machine.test(sample.nights[-1], category="mgpu", code=4)["reason"]


def test_no_gpu_is_skipped_and_allowing_it_changes_only_the_exit_code(podman, machine, sample):
    machine.test(sample.nights[-1], category="sgpu", code=4)
    record = machine.test(sample.nights[-1], "--allow-skip", category="sgpu")
    assert record["conclusion"] == "skipped"
    assert set(outcomes(record).values()) == {"not-run"}


def test_a_broken_driver_is_an_error_that_no_flag_allows(podman, machine, sample):
    machine.program("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in machine.test(sample.nights[-1], "--allow-skip", category="sgpu", code=3)["reason"]


def test_a_gpu_that_podman_cannot_resolve_is_an_error_with_the_fix(gpu_machine, sample):
    gpu_machine.configure(gpu={"cdi_kind": "torchrepro.test/absent"})
    record = gpu_machine.test(sample.nights[-1], "--allow-failures", "--allow-skip", category="sgpu", code=3)
    assert "unresolvable CDI devices" in record["reason"]
    assert "torchrepro doctor" in record["reason"]
    assert not gpu_machine.containers(record)


def test_a_gpu_that_the_container_does_not_see_stops_the_run_before_the_tests(gpu_machine, stand_in_gpus, sample):
    gpu_machine.configure(gpu={"cdi_kind": stand_in_gpus.blind})
    record = gpu_machine.test(sample.nights[-1], category="sgpu", code=3)
    assert "given 1 GPU, and torch sees 0" in record["reason"]
    assert "container_use_devices" in record["reason"]
    assert list(outcomes(record).values()) == ["error"] + ["not-run"] * 4
    assert "label=disable" not in record["steps"][0]["command"]


def test_a_gpu_that_drops_out_during_the_run_is_an_error(gpu_machine, stand_in_gpus, sample):
    real = gpu_machine.call("sh", "-c", "command -v podman").stdout.strip()
    swap = f"s,{stand_in_gpus.working},{stand_in_gpus.blind},"
    swapped = f'for a; do shift; set -- "$@" "$(printf %s "$a" | sed {swap})"; done'
    gpu_machine.program("podman", f'case "$4" in *-3) {swapped};; esac; exec {real} "$@"')
    record = gpu_machine.test(sample.nights[-1], "-i", "test_cuda", category="sgpu", code=3)
    assert outcomes(record) == {"count GPUs before": "passed", "test_cuda": "passed", "count GPUs after": "error"}
