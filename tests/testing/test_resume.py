"""--resume, on runs that real signals cut short."""

import json
import os
import random
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest

from lab import INVOKE, NOX, ROOT, TORCHREPRO, Machine, Upstream, case_file, failed_ids, outcomes, wait_for
from torchrepro.results.cases import Results
from torchrepro.results.logscan import Log
from torchrepro.runner.cut_off import _add_from_log

pytestmark = pytest.mark.slow

# Each file notes that it started. The folder that SWITCHES names steers the tests.
START = """
switches = os.environ.get("SWITCHES", "/nowhere")
if os.path.isdir(switches):
    with open(f"{switches}/started", "a") as log:
        log.write(os.path.basename(__file__)[:-3] + "\\n")
def on(self, name): return os.path.exists(f"{self.switches}/{name}")
def hang(self):
    print("hanging", flush=True)
    while self.on("hang"): time.sleep(0.05)
"""
BODIES = {
    "test_good": "def test_it(self): pass\n@unittest.skip('no')\ndef test_not(self): pass",
    "test_bad": "def test_a(self): self.fail('always')\ndef test_b(self): pass",
    "test_broken": "assert not os.path.exists(f'{switches}/hang')\ndef test_it(self): pass",
    "test_shaky": "tries = []\ndef test_it(self): self.tries.append(1); self.assertGreater(len(self.tries), 1)",
    "test_slow": "def test_a(self): self.assertFalse(self.on('fail'))\ndef test_b(self): self.hang()",
    # Its first failure never gets into a report, and its output parts its name from its verdict.
    "test_stuck": "def test_a(self): print('noise'); self.assertFalse(self.on('fail'))\n"
    "@classmethod\ndef tearDownClass(cls): cls().hang()",
}
TWO = ("-i", "test_good", "test_slow")


@pytest.fixture(scope="module")
def built(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    upstream = Upstream(Path(shutil.copytree(sample.path, folder / "upstream")))
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    machine = Machine(folder / "machine", upstream.path, {"SWITCHES": str(folder / "switches")})
    machine.sha = upstream.commit({f"test/{name}.py": case_file(START + body) for name, body in BODIES.items()})
    machine.repository, machine.switches = upstream, folder / "switches"
    machine.configure(engine="host")
    machine.run("build", "--sha", machine.sha)
    return machine


@pytest.fixture
def box(built):
    """One machine, which has the image and no run."""
    for folder in (built.home / "runs", built.switches):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    (built.path / "output.txt").unlink(missing_ok=True)
    categories = {"cpu": {"critical": ["test_good", "test_slow"]}, "inductor": {"critical": ["test_good"]}}
    built.configure(categories=categories, env={})
    return built


def command(box, *arguments):
    name = ["nightly"] if "--categories=cpu,inductor" in arguments else ["test", "--category=cpu"]
    return (*TORCHREPRO, *name, *box.options, "--sha", box.sha, *arguments)


@contextmanager
def hanging(box, *argv):
    (box.switches / "hang").touch()
    output, before = box.path / "output.txt", printed(box).count("hanging\n")
    with box.started(*argv) as process:
        wait_for(lambda: process.poll() is not None or printed(box).count("hanging\n") > before)
        assert process.poll() is None, output.read_text()
        yield process
    (box.switches / "hang").unlink()


def printed(box):
    return (box.path / "output.txt").read_text() if (box.path / "output.txt").exists() else ""


def cut_off(box, *argv, by=signal.SIGINT):
    with hanging(box, *argv) as process:
        process.send_signal(by)
        process.wait()
    return latest(box)


def latest(box):
    return max(box.records(), key=lambda record: record["id"])


def resume(box, *arguments, name="test", code=0):
    return box.call(*TORCHREPRO, name, "--json", "--resume", *arguments, code=code).json


def refusal(box, *arguments, name="test"):
    before = len(box.records())
    reason = resume(box, *arguments, name=name, code=2)["reason"]
    assert len(box.records()) == before
    return reason


def starts(box):
    return Counter((box.switches / "started").read_text().split() if (box.switches / "started").exists() else ())


def result(box, record):
    lines = (box.home / "runs" / record["id"] / "results.jsonl").read_text().splitlines()
    cases = sorted((case["id"], case["status"], case["attempts"], case["step"]) for case in map(json.loads, lines))
    listed = [sorted(case["id"] for case in record[key]) for key in ("failures", "flaky")]
    return record["conclusion"], record["reason"], record["counts"], outcomes(record), cases, listed


def test_a_run_that_is_killed_anywhere_and_resumed_ends_like_one_that_was_not(box):
    whole = command(box, "-i", "test_good", "test_bad", "test_shaky", "test_slow")
    expected = box.call(*whole, "--json", code=1).json
    seconds, wanted = sum(step["duration"] for step in expected["steps"]), result(box, expected)
    resumed = 0
    for seed in range(int(os.environ.get("RESUME_SEEDS", "6"))):
        chance, finished = random.Random(seed), {}
        argv, shares = (*whole, f"--jobs={chance.choice([1, 2])}"), [chance.random(), chance.random() / 2, None]
        for share in shares:
            before = latest(box)["id"]
            with box.started(*argv) as process:
                wait_for(lambda before=before, process=process: process.poll() or latest(box)["id"] != before)
                if share is not None:
                    time.sleep(share * seconds)  # This only chooses the point: any will do.
                    process.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGHUP]))
                process.wait()
            record = latest(box)
            assert {name: starts(box)[name] for name in finished} == finished, seed
            finished = {
                name: starts(box)[name] for name, end in outcomes(record).items() if end in ("passed", "failed")
            }
            if record["conclusion"] not in ("running", "cancelled"):
                break
            argv, resumed = (*TORCHREPRO, "test", "--resume"), resumed + 1
        assert result(box, record) == wanted, (seed, printed(box)[-3000:])
    assert resumed


@pytest.mark.parametrize("file", ["test_slow", "test_stuck"])
def test_a_failure_in_the_command_that_was_cut_off_outlasts_two_resumes(box, file):
    (box.switches / "fail").touch()
    cut_off(box, *command(box, "-i", file), by=signal.SIGKILL)
    (box.switches / "fail").unlink()
    cut_off(box, *TORCHREPRO, "test", "--resume")
    record = resume(box, code=1)
    assert failed_ids(record) == [f"test/{file}.py::T::test_a"]
    assert "before the run was interrupted" in record["failures"][0]["message"]
    assert "1 test had already failed" in record["notes"][-1]
    assert box.inspect("report", code=None)["conclusion"] == "failure"


def test_the_log_tells_of_failures_that_no_report_has():
    lines = [
        "",
        "t.py::T::plain FAILED [0.1s] [ 1%]",
        "t.py::T::noisy [W] a warning",
        "ends with no newlineFAILED [0.1s] [ 2%]",
        "t.py::T::set_up ERROR [0.1s] [ 3%]",
        "t.py::T::retried ('RERUN', {'yellow': True}) [0.1s] [ 4%]",
        "t.py::T::good ERROR [main] is logged, and expected",
        "PASSED [0.1s] [ 5%]",
        "FAILED [0.1s] t.py::T::plain - in the summary",
    ]
    _add_from_log(results := Results(0), Log(BytesIO("\n".join(lines).encode())))
    found = {case.id.rpartition(":")[2]: case.status for case in results.cases.values()}
    assert found == {"plain": "failed", "noisy": "failed", "set_up": "failed", "retried": "flaky"}


def test_a_failure_of_a_whole_file_outlasts_a_lost_gpu(box):
    first = cut_off(box, *command(box, "-i", "test_broken", "test_slow"))
    first["steps"][0]["lost_gpu"] = True
    (box.home / "runs" / first["id"] / "run.json").write_text(json.dumps(first))
    assert failed_ids(resume(box, code=1)) == ["test/test_broken.py"]
    assert starts(box)["test_broken"] > 1


def test_the_printed_line_resumes_with_the_first_calls_options(box):
    first = cut_off(box, *command(box, "-i", "test_bad", "test_slow", "--allow-failures", "--env=A=b c"))
    program, *words = shlex.split(printed(box).partition("To resume:\n")[2])
    assert (Path(program), words) == (ROOT / "scripts/nox", ["-s", "tests-cpu", "--", "--resume", first["id"]])
    record = box.call(*NOX, *words, "--json").json
    assert (record["conclusion"], record["resumed_from"], record["extra_env"]) == ("failure", first["id"], ["A=b c"])
    assert record["steps"][0] == first["steps"][0]
    assert "always" in box.run("logs", record["id"], code=None).output
    assert "has finished" in refusal(box, first["id"])
    assert "To resume" not in box.run("nightly", "--resume", code=2).stderr  # That line would be refused in turn.


def test_a_replay_is_compared_with_every_attempt(box):
    cut_off(box, *command(box, *TWO, "--jobs=2"))
    record = resume(box, "--jobs=1")
    (difference,) = box.inspect("test", "--category=cpu", "--replay", record["id"])["differences"]
    assert difference.startswith("commands running at once")


def test_a_night_is_resumed_as_one_night(box):
    first = cut_off(box, *command(box, "--categories=cpu,inductor"), by=signal.SIGKILL)
    box.repository.commit()
    assert "Leave out --sha" in refusal(box, "--sha=main", name="nightly")
    assert "nightly -- --resume" in refusal(box)
    box.configure(env={"NEW": "1"})
    assert "the config has changed" in refusal(box, name="nightly")
    box.configure(env={})
    build = box.home / "runs" / box.records()[0]["id"]
    aside = build.rename(box.path / "aside")
    assert "its build job has been removed" in refusal(box, name="nightly")
    aside.rename(build)
    night = box.call(*INVOKE, "nightly", "--resume", "--json", cwd=ROOT).json
    assert [(run["category"], run["sha"], run["group"]) for run in night["runs"]] == [
        (category, box.sha, first["group"]) for category in ("build", "cpu", "inductor")
    ]
    assert starts(box) == {"test_good": 2, "test_slow": 2}
    for name in ("last", first["group"], box.sha):
        assert box.inspect("report", name, "--fail-on-error")["conclusion"] == "success"
    box.run("triage")
    (indexed,) = box.inspect("history")["nights"]
    assert set(indexed["conclusions"].values()) == {"success"}
    assert "has finished" in refusal(box, name="nightly")


def test_a_night_whose_build_was_cut_off_builds_again(box):
    script = box.repository.read(".ci/pytorch/build.sh")
    wait = 'echo hanging; while [ -e "$SWITCHES/hang" ]; do sleep 0.05; done\n'
    sha = box.repository.commit({".ci/pytorch/build.sh": script.replace("\n", f"\n{wait}", 1)})
    first = cut_off(box, *command(box, "--categories=cpu,inductor", "--sha", sha, "-i", "test_good"))
    assert first["category"] == "build"
    assert f"-s nightly -- --resume {first['id']}" in printed(box)
    night = resume(box, first["id"], name="nightly")
    assert [(run["sha"], run["filtered"]) for run in night["runs"]] == [(sha, False), (sha, True), (sha, True)]
    assert box.inspect("report", "--fail-on-error")["conclusion"] == "success"


def test_ctrl_c_after_a_job_prints_the_line_if_another_is_due(box):
    def night(cut_after, *arguments):
        script = (
            "import signal; from torchrepro.cli import jobs, main\n"
            f"jobs.show_run = lambda _, run, __: run.record.category != '{cut_after}' or signal.raise_signal(2)\n"
            "main.script()"
        )
        return box.call(sys.executable, "-c", script, *arguments, code=130).output

    assert "To resume:" in night("cpu", *command(box, "--categories=cpu,inductor")[len(TORCHREPRO) :])
    assert "To resume:" not in night("inductor", "nightly", "--resume")
    assert starts(box) == {"test_good": 2, "test_slow": 1}


def test_a_session_that_never_started_is_run_without_resume(box):
    cut_off(box, *NOX, "-s", "tests-cpu", "tests-inductor", "--", *box.options, "--sha", box.sha)
    assert "Run it without --resume" in refusal(box, "--category=inductor")


def test_a_resumed_shard_completes_its_job(box):
    other = box.call(*command(box, "-i", "test_slow", "--shard=2/2", "--json"), code=None).json
    assert not other["steps"]
    cut_off(box, *command(box, "-i", "test_slow", "--shard=1/2"))
    assert resume(box, "--shard=1/2")["shard"] == [1, 2]
    assert box.inspect("report", "--fail-on-error")["conclusion"] == "success"


def test_a_run_that_another_process_has_is_refused(box):
    with hanging(box, *command(box, *TWO)):
        assert "still running" in refusal(box)
    first = latest(box)
    with hanging(box, *TORCHREPRO, "test", "--resume"):
        assert "being resumed" in refusal(box, first["id"])
    assert resume(box, first["id"])["conclusion"] == "success"
    assert starts(box)["test_good"] == 1


def test_what_would_change_the_run_is_refused(box, tmp_path):
    edited = tmp_path / "src/test/test_good.py"
    edited.parent.mkdir(parents=True)
    edited.write_text(content := case_file("def test_mine(self): pass"))
    first = cut_off(box, *command(box, *TWO, "--src", tmp_path / "src", "--env=MY_TOKEN=hunter22"))
    assert "hunter22" not in json.dumps(first) + printed(box)
    assert "add --env MY_TOKEN" in refusal(box)
    secret = "--env=MY_TOKEN=another"
    assert "started without --keyword" in refusal(box, secret, "-k", "x")
    assert "started with --include test_good test_slow" in refusal(box, secret, "-i", "test_bad")
    assert "not started with that --env A" in refusal(box, secret, "--env=A=1")
    assert "cannot push" in refusal(box, secret, "--push")
    assert "made by `test`, for cpu" in refusal(box, name="nightly")
    assert "not a run of this host" in refusal(box, shutil.copytree(box.home / "runs" / first["id"], tmp_path / "run"))
    assert "not a run of this host" in refusal(box, "20260101-000000-00000000")
    edited.write_text(content + "# more\n")
    assert "edits in" in refusal(box, secret)
    edited.write_text(content)

    path = box.home / "runs" / first["id"] / "run.json"
    path.write_text(json.dumps({key: value for key, value in first.items() if key != "request"}))
    assert "a release that had no --resume" in refusal(box)
    path.write_text(json.dumps(first | {"image": first["image"] | {"id": "0" * 64}}))
    assert "has been removed" in refusal(box, secret)
    request = first["request"] | {"options": first["request"]["options"] | {"on": ["--on", "box"]}}
    path.write_text(json.dumps(first | {"request": request}))
    assert f"--resume {first['id']} --on box --src" in refusal(box, secret)
    path.write_text(json.dumps(first))
    assert resume(box, secret, *TWO)["edited"] == ["test/test_good.py"]


@pytest.fixture
def gpu_machine(machine, stand_in_gpus):
    machine.show_gpus(2)
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working})
    return machine


def test_in_podman_an_error_and_a_kill_are_resumed_but_not_what_ran_on_a_lost_gpu(gpu_machine, sample):
    machine, real = gpu_machine, shutil.which("podman")
    # The GPU drops out in the second file, and podman fails in the third.
    lose = f"sed -i '1a exit 15' {machine.path}/bin/nvidia-smi"
    machine.program("podman", f'case "$4" in *-3) {lose};; *-4) exit 125;; esac; exec {real} "$@"')
    first = machine.test(sample.nights[-2], category="sgpu", code=3)
    assert list(outcomes(first).values()) == ["passed", "passed", "passed", "error", "not-run"]
    assert "GPUs are back" in resume(machine, code=3)["reason"]

    machine.show_gpus(2)
    machine.program("podman", f'case "$4" in *-4) kill -9 $PPID;; esac; exec {real} "$@"')
    machine.call(*TORCHREPRO, "test", "--resume", code=-signal.SIGKILL)
    (machine.path / "bin/podman").unlink()
    record = resume(machine)
    again = [new["name"] for old, new in zip(first["steps"], record["steps"], strict=True) if old != new]
    assert again == ["count GPUs before", "test_ops", "test_torch", "count GPUs after"]
    assert result(machine, record) == result(machine, machine.test(sample.nights[-2], category="sgpu"))


def test_a_run_whose_last_count_missed_a_gpu_is_refused(gpu_machine, sample):
    real = shutil.which("podman")
    gpu_machine.program("podman", f'case "$4" in *-3) echo "GPUs: 0"; exit;; esac; exec {real} "$@"')
    done = gpu_machine.run("test", "--category=sgpu", "--sha", sample.nights[-2], "-i", "test_cuda", code=3)
    assert "To resume" not in done.output
    assert "has finished" in refusal(gpu_machine)
    (record,) = gpu_machine.records()
    (gpu_machine.home / "runs" / record["id"] / "run.json").write_text(json.dumps(record | {"conclusion": "cancelled"}))
    assert "a GPU went missing" in refusal(gpu_machine)
