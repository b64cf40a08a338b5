import re
import shlex
import subprocess
import time
from pathlib import Path

from acceptance.real_pytorch import PREFIX, with_fault, with_files
from direct import context_of
from lab import Machine
from torchrepro.model.run import Origin, Run
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.repro.cases import targets_in
from torchrepro.testing.run import prepare_replay
from torchrepro.testing.start import start_record
from torchrepro.upstream.runtest import plain_commands

SHARES = "return _from_dlpack(dlpack)"
FILE, POLLUTER, VICTIM = "test/test_dlpack.py", "test_dlpack_normalize_strides", "test_dlpack_shared_storage"
PRINTS_FOUR_DIGITS = 'self.assertEqual(str(torch.tensor([0.125])), "tensor([0.1250])")'


def test_ten_tries_share_one_import_and_fail_as_they_do_alone(run_command, pytorch, tmp_path):
    image = with_fault(pytorch.image, "utils/dlpack.py", SHARES, f"{SHARES}.clone()")
    where = ("--platform=cpu", "--image", image, "--sha", pytorch.sha, "--upstream", pytorch.upstream)
    record = run_command("test", "--category=cpu", *where, "-i", "test_dlpack", "-k", "shared_storage", code=1)
    run = Run.open(Path(record["path"]), Origin.OWN)
    with context_of(Machine(tmp_path / "machine", pytorch.upstream), platform="cpu", registry="none") as context:
        plan, image = prepare_replay(context, run)
        recorder = start_record(context, "cpu", plan, image, purpose="repro")
        recorder.pin(plan.inputs)
        runner, (target,) = ProbeRunner(recorder), targets_in(run, plan, run.record.failures)
        started = time.monotonic()
        shared = runner.run(Probe(Check(target, "alone"), count=10)).trials
        between = time.monotonic()
        assert len(shared) == 10, recorder.run.log(0).read_text()
        alone = [runner.run(Probe(Check(target, "alone"))).trials[0] for _ in range(10)]
    print(f"10 tries take {between - started:.0f} s shared, and {time.monotonic() - between:.0f} s alone")
    assert {(trial.result, trial.signature) for trial in (*shared, *alone)} == {("failed", target.expected)}


def test_a_polluter_in_a_real_file_is_found_and_its_command_fails(run_command, pytorch):
    # The leak is one that PyTorch's own checks between tests do not catch.
    source = (pytorch.upstream / FILE).read_text()
    for name, line in ((POLLUTER, "torch.set_printoptions(precision=2)"), (VICTIM, PRINTS_FOUR_DIGITS)):
        (header,) = re.findall(rf"    def {name}\(.*:\n", source)
        source = source.replace(header, f"{header}        {line}\n")
    image = with_files(pytorch.image, {f"/pytorch/{FILE}": source})
    where = ("--platform=cpu", "--image", image, "--sha", pytorch.sha, "--upstream", pytorch.upstream)
    record = run_command("test", "--category=cpu", *where, "-i", FILE)
    (victim,) = record["flaky"]
    assert victim["passed_alone"]

    found = run_command("repro", record["id"], "--test", victim["id"], code=1)
    (result,) = found["results"]
    print(f"{len(found['runs'][0]['steps'])} runs in all: {result['command']}")
    assert result["verdict"] == "order-dependent"
    assert result["polluted_by"] == [f"{FILE}::TestTorchDlPackCPU::{POLLUTER}_cpu"]
    under_pytest = shlex.join(plain_commands([*result["polluted_by"], victim["id"]])[1])
    for command, summary in ((result["command"], "FAILED (failures=1)"), (under_pytest, "1 failed, 1 passed")):
        inside = ["podman", "run", "--rm", f"--env=PATH={PREFIX}/bin:/usr/bin", image, "sh", "-c", command]
        done = subprocess.run(inside, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert (done.returncode, summary in done.stdout, "tensor([0.12])" in done.stdout) == (1, True, True)
