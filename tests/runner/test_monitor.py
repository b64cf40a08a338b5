"""The utilisation monitor, from its samples to the page."""

import time
from pathlib import Path

import psutil
import pytest

from lab import wait_for
from records import write_run
from torchrepro.model.usage import MAX_SAMPLES, Usage, UsageSample, read_usage
from torchrepro.runner import monitor


@pytest.fixture
def run(machine, monkeypatch):
    monkeypatch.setenv("PATH", machine.env["PATH"])
    monkeypatch.setattr(monitor, "_SAVE_EVERY", 0)
    return write_run(machine.home / "runs", {})


def samples(run):
    return [sample for host in read_usage(run.path) for sample in host.samples]


def test_a_real_run_is_sampled_unless_that_is_off(podman, machine, sample):
    record = machine.test(sample.nights[-2], "-i", "test_nn")
    [host] = read_usage(Path(record["path"]))
    assert host.samples[-1].end - host.samples[0].start >= record["steps"][0]["duration"]
    assert all(host.samples[0].percent[name] > 0 for name in ("cpu", "memory", "disk"))
    assert "<path d=" in Path(machine.inspect("report")["html"]).read_text()
    machine.configure(monitor_interval="off")
    assert read_usage(Path(machine.test(sample.nights[-2], "-i", "test_nn")["path"])) == []
    machine.configure(monitor_interval="never")
    assert "Expected off" in machine.run("build", code=2).stderr


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_busiest_gpu_counts(machine, run, vendor, tmp_path, monkeypatch):
    machine.program("nvidia-smi", "echo '10, 60, 80'; echo '90, 20, 80'; echo '[N/A], [N/A], [N/A]'")
    monkeypatch.setattr(monitor, "DRM", tmp_path)
    for number, values in enumerate([(10, 60, 80), (90, 20, 80), ()]):
        (device := tmp_path / f"renderD{128 + number}" / "device").mkdir(parents=True)
        for name, value in zip(["gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total"], values, strict=False):
            (device / name).write_text(f"{value}\n")
    with monitor.monitoring(run, 0.05, vendor):
        percent = wait_for(lambda: [s.percent for s in samples(run) if "gpu" in s.percent], 10)[0]
    assert (percent["gpu"], percent["gpu_memory"]) == (90, 75)


def test_a_hung_query_holds_nothing_up_and_is_not_left_behind(machine, run, tmp_path):
    machine.program("nvidia-smi", f"echo $$ >> {tmp_path}/pids; exec sleep 60")
    with pytest.raises(KeyboardInterrupt), monitor.monitoring(run, 0.05, "nvidia"):
        wait_for(lambda: len(samples(run)) > 3 and (tmp_path / "pids").exists(), 10)
        [query] = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        interrupted = time.monotonic()
        raise KeyboardInterrupt
    query.wait(5)
    assert time.monotonic() - interrupted < 2


def test_a_file_that_cannot_be_written_fails_nothing(run):
    (run.path / "usage.json").mkdir()
    with monitor.monitoring(run, 5, None):
        pass
    assert sorted(path.name for path in run.path.iterdir()) == ["results.jsonl", "run.json", "usage.json"]


def test_a_long_run_stays_small_and_keeps_its_peak():
    usage = Usage()
    for at in range(5000):
        usage.add(UsageSample(at, at + 1, {"cpu": at % 2 * 100, "memory": 99 if at == 777 else 1}))
    assert (len(usage.samples), usage.samples[0].start, usage.samples[-1].end) == (MAX_SAMPLES, 0, 5000)
    assert max(s.end - s.start for s in usage.samples) <= 2 * 5000 / MAX_SAMPLES
    assert [s.start <= 777 < s.end for s in usage.samples if s.percent["memory"] == 99] == [True]
    assert sum(s.percent["cpu"] * (s.end - s.start) for s in usage.samples) / 5000 == pytest.approx(50, abs=0.2)
