"""Colleagues on one host. Each has a state folder of their own, and all share the stand-in GPUs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timedelta
from itertools import combinations
from pathlib import Path

import pytest

from lab import TORCHREPRO, case_file, lacking, wait_for
from torchrepro.engine import claims, gpus
from torchrepro.engine.claims import choose
from torchrepro.engine.gpus import Gpu
from torchrepro.engine.lease import Lease
from torchrepro.model.progress import Progress
from torchrepro.workspace.workspace import Workspace

# It holds the GPUs that it gets until its input ends. As root, it can become another user once all is imported.
HOLDER = """
import os, sys
from torchrepro.engine.claims import Claims
from torchrepro.engine.gpus import Gpu
from torchrepro.model.progress import Progress
class Printing(Progress):
    def say(self, message): print(message.replace("\\n", " "), flush=True)
count, what, uid = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
if uid != os.getuid():
    os.setuid(uid)
os.umask(0o077)
pool = [Gpu(index, uuid=f"GPU-{index}abc") for index in range(2)]
claims = Claims(os.urandom(4).hex(), Printing())
print("got", *(gpu.index for gpu in claims.take([tuple(pool[:count])], 1, pool, what, "host").values()), flush=True)
sys.stdin.read()
claims.release()
"""
# It runs until a file appears among its reports, which are in the run's folder.
WAITS = case_file("""
def test_it(self):
    print("started", flush=True)
    while not os.path.exists("/pytorch/test/test-reports/go"):
        time.sleep(0.05)
""")


@contextmanager
def holder(machine, count, what="a test", uid=None):
    command = [sys.executable, "-c", HOLDER, str(count), what, str(uid or os.getuid())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=machine.env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def gpus_of(process):
    return next(line for line in process.stdout if line.startswith("got")).split()[1:]


def test_a_seat_keeps_its_models_and_gets_the_idlest():
    a, b, c, display = pool = [Gpu(i, model, f"GPU-{i}") for i, model in enumerate(["H100", "H100", "H100", "GT 710"])]
    assert choose([(a,)], pool, {a.identity: 2**33, b.identity: 2**22}) == {a: b}
    assert choose([(a,)], [display], {}) == {}
    assert choose([(a,), (b,), (c,)], [b, c], {}) == {a: b, b: c}
    assert choose([tuple(pool)], pool, {a.identity: 2**33}) == dict(zip(pool, pool, strict=True))


def test_amd_tells_its_used_memory_by_device_node(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "DRM", tmp_path)
    (tmp_path / "renderD136/device").mkdir(parents=True)
    (tmp_path / "renderD136/device/mem_info_vram_used").write_text("298229760\n")
    both = [Gpu(i, "gfx90a", "GPU-0000000000000000", f"/dev/dri/renderD{128 + 8 * i}") for i in range(2)]
    assert gpus.used_memory(both) == {"/dev/dri/renderD136": 298229760}


def test_one_who_needs_every_gpu_is_not_overtaken(machine):
    with ExitStack() as stack:
        first = stack.enter_context(holder(machine, 1, "the first"))
        assert gpus_of(first) == ["0"]
        wide = stack.enter_context(holder(machine, 2, "the wide one"))
        assert re.match(r"Waiting for 2 GPUs, behind: .*, the first, on 1 GPU since 20", wide.stdout.readline())
        late = stack.enter_context(holder(machine, 1))
        assert "the wide one, waiting since" in late.stdout.readline()
        first.stdin.close()
        assert gpus_of(wide) == ["0", "1"]
        wide.kill()
        assert gpus_of(late) == ["0"]


def test_the_guard_goes_by_the_lease_that_a_remote_job_brings(tmp_path, monkeypatch):
    for name in ("TORCHREPRO_HOME", "TORCHREPRO_GPU_LOCKS"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(claims, "used_memory", lambda _: {})
    workspace = Workspace(tmp_path, Progress())
    workspace.lease = Lease(workspace.home)
    with closing(workspace):
        workspace.claims.take([(Gpu(0),)], 1, [Gpu(0)], "a test", "host")
        assert [path.name for path in (tmp_path / "TORCHREPRO_GPU_LOCKS").iterdir()] == [workspace.lease.owner]


def test_the_guard_outlasts_a_fault_of_podman_in_any_folder(machine):
    machine.program(
        "podman", 'case $1 in ps) test ! -e "$0.ps" && touch "$0.ps" && exit 125; echo c;; *) touch "$0.$1"; esac'
    )
    (machine.path / "psutil.py").write_text("raise SystemExit")
    dies = "import os; from torchrepro.engine.guard import guarding\nwith guarding(0, 'nobody', 'podman'): os._exit(0)"
    machine.call(sys.executable, "-P", "-c", dies)
    wait_for((machine.path / "bin/podman.rm").exists)


def test_ctrl_z_never_suspends_a_run_while_it_keeps_the_others_out(machine):
    ctrl_z = (
        "import os, signal; from torchrepro.engine import claims\n"
        "claims._rivals = lambda *_: os.kill(os.getpid(), signal.SIGTSTP) or ()\n"
    )
    command = [sys.executable, "-c", ctrl_z + HOLDER, "1", "a test", str(os.getuid())]
    assert machine.call(*command, process_group=0).stdout == "got 0\n"


def test_other_users_claims_count_and_their_litter_does_not(machine):
    if os.getuid():
        lacking("becoming another user needs root")
    with ExitStack() as stack:
        parent = Path(tempfile.mkdtemp(dir="/tmp"))  # Other users cannot enter pytest's folders.
        stack.callback(shutil.rmtree, parent)
        parent.chmod(0o1777)
        machine.env["TORCHREPRO_GPU_LOCKS"] = str(folder := parent / "locks")
        first = stack.enter_context(holder(machine, 1, "\x1b[2Jred\x07\nforged", uid=61001))
        assert gpus_of(first) == ["0"]
        os.mkfifo(folder / "pipe")
        (folder / "link").symlink_to(next(folder.glob("????????")))
        (folder / "junk").write_text("[" * 9999)
        (folder / "dead").write_text(json.dumps({"since": 0, "what": "", "gpus": ["GPU-1abc"]}))
        assert gpus_of(stack.enter_context(holder(machine, 1, uid=61002))) == ["1"]
        third = stack.enter_context(holder(machine, 1, uid=61003))
        assert re.search(r"behind: +user 61001, red, on 1 GPU since [^,]* user 61002, a test,", third.stdout.readline())
        first.kill()
        assert gpus_of(third) == ["0"]


@pytest.fixture
def colleague(new_machine, stand_in_gpus, sample, tmp_path):
    def make(**shown):
        machine = new_machine(sample.path, TORCHREPRO_GPU_LOCKS=str(tmp_path / "locks"))
        machine.show_gpus(2, **shown)
        machine.configure(gpu={"cdi_kind": stand_in_gpus.working})
        machine.sgpu = (*TORCHREPRO, "test", *machine.options, "--category=sgpu", "--sha", sample.nights[-2])
        return machine

    return make


def used(record):
    """The GPUs that the steps name, which must be those of their podman lines."""
    for step in record["steps"]:
        assert re.findall(r"--device \S+=(\S+)", step["command"]) == step["gpus"]
    return {gpu for step in record["steps"] for gpu in step["gpus"]}


def span(record):
    first, last = (datetime.fromisoformat(record["steps"][at]["started"]) for at in (0, -1))
    return first, last + timedelta(seconds=record["steps"][-1]["duration"])


def wait_until_it_waits(machine):
    wait_for(lambda: "Waiting for 1 GPU" in (machine.path / "output.txt").read_text())


def test_four_runs_at_once_on_two_gpus_never_share_one_and_all_finish(colleague):
    machines = [colleague() for _ in range(4)]
    with ExitStack() as stack:
        gate = stack.enter_context(holder(machines[0], 2))
        gpus_of(gate)
        processes = [stack.enter_context(machine.started(*machine.sgpu, "-i", "test_cuda")) for machine in machines]
        for machine in machines:
            wait_until_it_waits(machine)
        opened = datetime.now().astimezone()
        gate.stdin.close()
        assert [process.wait() for process in processes] == [0] * 4
    records = [machine.records()[0] for machine in machines]
    assert [len(used(record)) for record in records] == [1] * 4
    assert all(span(record)[0] > opened for record in records)  # So no step's clock ran during the wait.
    for one, other in combinations(sorted(records, key=span), 2):
        assert used(one) != used(other) or span(one)[1] <= span(other)[0]


def test_an_idle_gpu_is_preferred_and_another_gpu_is_no_difference(colleague):
    machine = colleague(used=[30000, 4])
    record = machine.call(*machine.sgpu, "-i", "test_cuda", "--json").json
    assert used(record) == {"GPU-1abc"}
    with holder(machine, 1) as other:
        assert gpus_of(other) == ["1"]
        done = machine.run("test", "--category=sgpu", "--replay", record["id"], "--json")
    assert (used(done.json), done.json["differences"]) == ({"GPU-0abc"}, [])
    assert "Another program is using" in done.stderr


def test_jobs_make_do_with_the_free_gpus_whatever_their_visible_order(colleague):
    machine = colleague()
    with holder(machine, 1) as other:
        assert gpus_of(other) == ["0"]
        machine.env["CUDA_VISIBLE_DEVICES"] = "1,0"
        record = machine.call(*machine.sgpu, "-i", "test_cuda", "--jobs=2", "--json").json
    assert (used(record), record["side_by_side"], len(record["host"]["gpus"])) == ({"GPU-1abc"}, 1, 1)


def test_a_colleague_with_no_nvidia_smi_keeps_off_a_claimed_gpu(colleague):
    machine = colleague()
    with holder(machine, 1) as other:
        assert gpus_of(other) == ["0"]
        machine.program("nvidia-smi", "exit 127")  # Removing it would uncover the host's own.
        assert used(machine.call(*machine.sgpu, "-i", "test_cuda", "--json").json) == {"GPU-1abc"}


def test_ctrl_c_ends_a_wait_and_a_dry_run_does_not_wait(colleague):
    machine = colleague()
    with holder(machine, 2) as other:
        gpus_of(other)
        machine.call(*machine.sgpu, "--dry-run")
        with machine.started(*machine.sgpu) as process:
            wait_until_it_waits(machine)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        assert len(os.listdir(machine.env["TORCHREPRO_GPU_LOCKS"])) == 1  # noqa: PTH208
    assert [record["conclusion"] for record in machine.records()] == ["cancelled"]


def test_a_killed_run_frees_its_gpu_once_its_container_is_gone(colleague, tmp_path):
    machine = colleague()
    (tmp_path / "src/test").mkdir(parents=True)
    (tmp_path / "src/test/test_cuda.py").write_text(WAITS)
    with machine.started(*machine.sgpu, "-i", "test_cuda", "--src", tmp_path / "src") as process:
        machine.wait_for_log(b"started")
        (record,) = machine.records()
        with holder(machine, 2) as other:
            assert f"sgpu run {record['id']}" in other.stdout.readline()
            process.kill()
            gpus_of(other)
            assert not machine.containers(record)
    machine.podman("rmi", "--no-prune", record["steps"][0]["image"])


def test_a_link_in_place_of_the_folder_is_refused_with_the_fix(colleague, tmp_path):
    machine = colleague()
    (tmp_path / "locks").symlink_to(tmp_path)
    assert "TORCHREPRO_GPU_LOCKS" in machine.call(*machine.sgpu, "--json", code=3).json["reason"]
