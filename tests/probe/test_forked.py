"""Tries that share an import must go as they would alone."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from direct import context_of
from lab import Machine, Upstream, case_file
from torchrepro.model.run import Origin, Run
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.probe.trials import KILLED, Target
from torchrepro.testing.run import prepare_replay
from torchrepro.testing.start import start_record
from torchrepro.util.errors import InfraError

pytestmark = pytest.mark.slow
FILE = "test/test_forks.py"
IMPORTS = """os, random, signal, subprocess, sys, tempfile, threading, time, mmap, socket
from pathlib import Path
print("importing now")
random.seed(1)
KEPT = tempfile.TemporaryDirectory()
Path(KEPT.name, "made").write_text("at import")
SOURCE = os.open(__file__, os.O_RDONLY)
exec(os.environ.get("AT_IMPORT", ""))"""
BODY = """
memory = []
@classmethod
def setUpClass(cls): cls.memory.append("set up")
def count(self):
    return int(max(Path("test-reports/torchrepro-tries").glob("*.json"), default=Path("0")).stem) + 1
def test_ok(self): pass
def test_leaves_things(self):
    self.assertEqual(self.memory, ["set up"])
    self.assertEqual(random.random(), random.Random(1).random())
    self.assertEqual(os.read(SOURCE, 6), b"import")
    self.assertEqual(Path(KEPT.name, "made").read_text(), "at import")
    Path(KEPT.name, "made").write_text("changed")
    cache = os.environ.get("TRITON_CACHE_DIR")
    for folder in (".", "test-reports", tempfile.gettempdir(), *([cache] if cache else [Path.home(), "/dev/shm"])):
        Path(folder, "left", "behind").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\\0" + KEPT.name)
        subprocess.Popen(["sleep", "600"], pass_fds=[server.fileno()], start_new_session=True)
def test_changes_a_source(self): Path("test_nn.py").write_text("")
def test_fails(self): raise KeyError("wrong")
def test_crashes(self): os.kill(os.getpid(), signal.SIGSEGV)
def test_quits(self): os._exit(0)
def test_skips(self): self.skipTest("not today")
def test_varies(self): [self.test_crashes, self.test_ok, self.test_fails, self.test_ok][self.count() - 1]()
def test_slow_then_hangs(self): time.sleep(1.5 if self.count() < 4 else 600)
def test_hangs(self): time.sleep(600)
def test_killed(self): self.count() < 2 or os.kill(os.getpid(), signal.SIGKILL)
def test_kills_itself(self): os.kill(os.getpid(), signal.SIGKILL)
def test_kills_its_parent(self): os.kill(os.getppid(), signal.SIGKILL)
def test_backend(self): Path(os.environ["TEMP_DIR"], "barrier", os.environ["BACKEND"]).mkdir()
"""


@pytest.fixture(scope="module")
def recorded(podman, sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    upstream = Upstream(shutil.copytree(sample.path, folder / "upstream"))
    sha = upstream.commit({FILE: case_file(BODY, IMPORTS)})
    machine = Machine(folder / "machine", upstream.path)
    paths = {
        engine: machine.test(sha, "--build", "--engine", engine, "-i", "test_forks", "-k", "test_ok")["path"]
        for engine in ("podman", "host")
    }
    yield machine, paths
    machine.clean_up()


@contextmanager
def trying(recorded, engine="host"):
    machine, paths = recorded
    with context_of(machine, engine=engine) as context:
        plan, image = prepare_replay(context, Run.open(Path(paths[engine]), Origin.OWN))
        recorder = start_record(context, "cpu", plan, image, purpose="repro")
        recorder.pin(plan.inputs)

        def target(name, at_import="", timeout=100, **more):
            (step,) = plan.steps
            step = replace(step, env={**step.env, "AT_IMPORT": at_import}, needs=replace(step.needs, timeout=timeout))
            return Target(f"{FILE}::T::test_{name}", step, **more)

        def forked(name, times=3, **how):
            return ProbeRunner(recorder).run(Probe(Check(target(name, **how), "alone"), count=times)).trials

        def shared(name, *riders, **how):
            probe = Probe(Check(target(name, **how), "alone"), riders=tuple(target(rider, **how) for rider in riders))
            result = ProbeRunner(recorder).run(probe)
            return [trial and kinds([trial])[0] for trial in (*result.trials, *result.riders)]

        yield SimpleNamespace(
            shared=shared,
            forked=forked,
            alone=lambda name, **how: forked(name, 1, **how)[0],
            steps=recorder.record.steps,
            log=lambda: recorder.run.log(len(recorder.record.steps) - 1).read_text(),
        )


def kinds(trials):
    return [trial.signature or trial.result for trial in trials]


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_each_try_starts_from_the_state_after_one_import(recorded, engine):
    with trying(recorded, engine) as lab:
        assert kinds(lab.forked("leaves_things")) == ["passed"] * 3, lab.log()
        assert (len(lab.steps), lab.steps[0].outcome, lab.log().count("importing now")) == (1, "passed", 1)
        assert kinds(lab.forked("backend", variant="gloo-init-file")) == ["passed"] * 3


def test_each_try_ends_as_it_would_alone(recorded):
    with trying(recorded) as lab:
        for name in ("fails", "crashes", "quits", "skips"):
            assert kinds(lab.forked(name, 2)) == kinds([lab.alone(name)]) * 2
        assert kinds(lab.forked("varies", 4)) == ["crashed", "passed", "KeyError: 'wrong'", "passed"]
        assert lab.steps[-1].counts.flaky == 1
        assert kinds(lab.forked("missing")) == ["absent"]


def test_a_hang_a_kill_or_a_lasting_change_ends_the_batch(recorded):
    with trying(recorded) as lab:
        assert kinds(lab.forked("slow_then_hangs", 9, timeout=4)) == ["passed"] * 3 + ["timed-out"]
        assert kinds(lab.forked("killed", expected=KILLED)) == ["passed", KILLED]
        with pytest.raises(InfraError, match="SIGKILL"):
            lab.forked("killed")
        assert kinds(lab.forked("changes_a_source")) == ["passed"]
        assert "the last one changed" in lab.log()


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_riders_end_as_they_would_alone_and_touch_no_other(recorded, engine):
    endings = {
        "missing": "absent",
        "crashes": "crashed",
        "leaves_things": "passed",
        "kills_itself": None,
        "fails": "KeyError: 'wrong'",
        "skips": "skipped",
    }
    with trying(recorded, engine) as lab:
        assert lab.shared(*endings, "leaves_things") == [*endings.values(), "passed"], lab.log()
        assert (len(lab.steps), lab.log().count("importing now")) == (1, 1)


def test_a_rider_that_cannot_share_costs_the_test_nothing(recorded):
    with trying(recorded) as lab:
        assert lab.shared("ok", "hangs", "ok") == ["passed", None, "passed"]
        assert lab.shared("ok", "changes_a_source", "ok") == ["passed", "passed"]
        assert lab.shared("fails", "kills_its_parent") == ["KeyError: 'wrong'"]
        assert lab.shared("fails", "ok", at_import="shared = mmap.mmap(-1, 8)") == ["KeyError: 'wrong'"]
        assert lab.steps[-1].counts.executed == 1


@pytest.mark.parametrize(
    ("at_import", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=[600], daemon=True).start()", "a thread"),
        ("subprocess.Popen(['sleep', '600'])", "a process"),
        ("device = open('/dev/full')", "/dev/full open"),
        ("shared = mmap.mmap(-1, 8)", "shared memory"),
    ],
)
def test_an_import_that_a_fork_would_not_survive_gives_one_ordinary_try(recorded, at_import, reason):
    with trying(recorded) as lab:
        assert kinds(lab.forked("fails", at_import=at_import)) == ["KeyError: 'wrong'"]
        assert len(lab.steps) == 1
        assert f"its import left {reason}" in lab.log()


def test_an_import_that_fails_or_hangs_is_one_try(recorded):
    with trying(recorded) as lab:
        (trial,) = lab.forked("ok", at_import="import missing")
        assert (trial.signature, trial.whole_file) == (lab.alone("ok", at_import="import missing").signature, True)
        assert kinds(lab.forked("ok", at_import="time.sleep(600)", timeout=1)) == ["timed-out"]
        assert kinds(lab.forked("hangs", at_import="shared = mmap.mmap(-1, 8)", timeout=2)) == ["timed-out"]
