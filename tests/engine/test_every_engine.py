"""What every engine must do with a step, on the real engines and in the awkward cases."""

import os
import signal
import time
from unittest import mock

import psutil
import pytest
from msgspec.structs import replace

from lab import wait_for
from torchrepro.engine import docker
from torchrepro.engine.base import Placement
from torchrepro.engine.choice import engine_named
from torchrepro.engine.container_line import Policy
from torchrepro.engine.network import Network
from torchrepro.model.plan import REPORTS, Mount, Needs, Step
from torchrepro.registry.client import Registry
from torchrepro.util.process import Watch

CONTAINERS = ["podman", "docker", "apptainer"]
in_containers = pytest.mark.parametrize("bench", CONTAINERS, indirect=True)
everywhere = pytest.mark.parametrize("bench", [*CONTAINERS, "host"], indirect=True)


class Bench:
    """Runs lines of Python as steps of one engine, in this process."""

    def __init__(self, engine, image, folder):
        self.engine, self.image, self.folder = engine, image, folder
        self.owner, self.reports = os.urandom(4).hex(), folder / "reports"
        self.reports.mkdir()

    def place(self, code, *, image=None, timeout=60, env=None, kind="tests", mounts=(), **placed):
        needs = Needs(timeout=timeout, mounts=(Mount("reports", REPORTS, writable=True), *mounts))
        argv = ("python", "-c", f"import os, signal, sys, time\n{code}", REPORTS)
        step = Step(name="step", kind=kind, image=image or self.image, argv=argv, needs=needs, env=env or {})
        name, volumes = (
            f"torchrepro-{self.owner}-{os.urandom(3).hex()}",
            {"reports": self.reports, "input": self.folder},
        )
        return step, Placement(name, self.owner, volumes, **placed)

    def run(self, code, **options):
        step, self.placement = self.place(code, **options)
        log = self.folder / "log"
        return self.engine.run(step, self.placement, Watch(log)), log.read_bytes()

    def is_anything_left(self):
        lines = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        has_container = self.engine.name in ("podman", "docker") and self.engine.owned(self.owner)
        return has_container or any(self.owner in word for line in lines for word in line)


@pytest.fixture
def bench(request, new_box, pushed, tmp_path):
    machine, name = new_box(request.param), request.param
    with mock.patch.dict(os.environ, machine.env, clear=True):
        docker.read_info.cache_clear()
        engine = engine_named(name, machine.home / "cache", Policy(network=Network(scratch=tmp_path)))
        if name == "host":
            image = machine.inspect("build", "--engine=host", "--sha", pushed.commits[-1])["image"]["id"]
        elif engine.find(image := pushed.record["image"]["id"]) is None:
            assert Registry(pushed.settings["registry"], lambda: tmp_path).pull(engine, pushed.ref)
        yield Bench(engine, image, tmp_path)


@everywhere
def test_output_and_variables_pass_as_they_are_and_nothing_else_does(bench, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has pytest ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    awkward = "a,b=c \"d\" 'e' $HOME $(id) `id` \\n é\nsecond line"
    for name in ("GITHUB_TOKEN", "APPTAINERENV_GITHUB_TOKEN"):
        monkeypatch.setenv(name, "the host's")
    code = (
        "assert 'GITHUB_TOKEN' not in os.environ and sys.stdin.read() == ''\n"
        "assert signal.getsignal(signal.SIGINT) is signal.default_int_handler\n"
        "open(sys.argv[1] + '/out', 'w').write(os.environ['SECRET'])\n"
        "os.write(1, b'\\0\\xff\\r\\n' + os.environb[b'AWKWARD']); sys.exit(2)"
    )
    done = bench.run(code, env={"AWKWARD": awkward}, given_secrets={"SECRET": f"s{awkward}"})
    assert done == (2, b"\0\xff\r\n" + awkward.encode())
    assert (bench.reports / "out").read_text() == f"s{awkward}"
    assert f"s{awkward}" not in " ".join(
        bench.engine.command(*bench.place("", given_secrets={"SECRET": f"s{awkward}"}))
    )


@everywhere
def test_a_signal_shows_in_the_exit_code_and_is_not_the_engines_fault(bench):
    for number in (signal.SIGSEGV, signal.SIGKILL):
        code, log = bench.run(f"os.kill(os.getpid(), {int(number)})")
        assert (code, bench.engine.fault(code, log.decode())) == (128 + number, None)


@everywhere
def test_a_step_that_will_not_stop_is_ended_with_its_children(bench):
    stubborn = (
        f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\nos.fork() or os.setsid()\ntime.sleep(600) # {bench.owner}"
    )
    assert bench.run(stubborn, timeout=2)[0] is None
    wait_for(lambda: not bench.is_anything_left(), 10)
    assert bench.run(f"os.fork() or (os.setsid(), time.sleep(600)) # {bench.owner}")[0] == 0
    wait_for(lambda: not bench.is_anything_left(), 10)


@in_containers
def test_it_is_a_timeout_too_if_the_engines_own_timer_fires_before_ours(bench):
    step, placement = bench.place("time.sleep(600)", timeout=1)

    def stall(log):
        time.sleep(1)
        return wait_for(lambda: not bench.is_anything_left(), 30) and False

    assert bench.engine.run(step, placement, Watch(bench.folder / "log", gives_up=stall)) is None
    assert bench.run("sys.exit(255)")[0] == 255


@in_containers
def test_a_missing_program_is_the_engines_fault_and_not_a_failed_test(bench):
    step, placement = bench.place("")
    log = bench.folder / "log"
    code = bench.engine.run(replace(step, argv=("no-such-program",)), placement, Watch(log))
    assert "lacks this program" in bench.engine.fault(code, log.read_text().strip())


@in_containers
def test_a_step_sees_nothing_of_the_host_or_of_an_earlier_step(bench):
    (bench.folder / "pinned").write_text("pinned")
    code = (
        f"assert not os.path.exists('{bench.folder}') and not any(map(os.path.exists, ['/tmp/left', '/left']))\n"
        "assert open('/pytorch/new/file').read() == 'pinned' and not os.access('/pytorch/new/file', os.W_OK)\n"
        "open('/left', 'w').close(); open('/tmp/left', 'wb').write(bytes(100 * 2**20))\n"
        "open(os.path.expanduser('~/left'), 'x').close()"
    )
    for _ in range(2):
        assert bench.run(code, mounts=[Mount("input", "/pytorch/new/file", file="pinned")]) == (0, b"")


@in_containers
def test_layers_stack_and_keep_no_secret(bench):
    made, image = [], None
    changes = [
        "os.remove('/etc/issue'); open('/a', 'w').write('1'); open('/b', 'w')",
        "open('/a', 'a').write('2'); os.remove('/b')",
    ]
    try:
        for change in changes:
            code = f"assert os.environ['TOKEN'] == 'hush-hush'; {change}"
            assert bench.run(code, image=image, keep=True, kind="install", given_secrets={"TOKEN": "hush-hush"}) == (
                0,
                b"",
            )
            made.append(image := bench.engine.snapshot(bench.placement, {"torchrepro.test": change[:2]}, 0).id)
        look = "print(open('/a').read(), os.path.exists('/b'), os.path.exists('/etc/issue'), 'TOKEN' in os.environ)"
        assert bench.run(look, image=image) == (0, b"12 False False False\n")
        found = bench.engine.find(image)
        assert found.labels["torchrepro.test"] == "op" and "hush" not in repr(found)
    finally:
        for image in reversed(made):
            bench.engine.remove_image(image)
    assert list(map(bench.engine.find, made)) == [None, None]
    assert bench.engine.find(bench.image)


@in_containers
def test_the_timeout_holds_without_us_and_the_next_run_clears_up(bench):
    """The step runs in a process that is killed."""
    waits = f"open(sys.argv[1] + '/up', 'w').close(); time.sleep(600) # {bench.owner}"
    for timeout in (3, 600):
        (bench.reports / "up").unlink(missing_ok=True)
        if (child := os.fork()) == 0:
            try:
                bench.run(waits, timeout=timeout)
            finally:
                os._exit(1)
        wait_for((bench.reports / "up").exists)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        if timeout == 600:
            assert bench.is_anything_left()
            bench.engine.remove_owned(bench.owner)
        wait_for(lambda: not bench.is_anything_left(), 30)
