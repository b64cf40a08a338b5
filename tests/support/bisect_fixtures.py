from contextlib import contextmanager
from unittest import mock

import pytest

from knobs import Bisector, write_upstream
from lab import Machine
from scripted import ScriptedMachine
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.cli.main import main


def _bisector(sample, folder, engine, kind=Machine):
    upstream = write_upstream(sample, folder / "upstream")
    machine = kind(folder / "machine", upstream.path, {"TOSSES": str(folder / "tosses")})
    return Bisector(machine, upstream, upstream.git("rev-parse", "HEAD"), engine)


@pytest.fixture(scope="session")
def scripted(sample, tmp_path_factory):
    """A machine that compiles nothing and starts no test process. See scripted.py for what it can do."""
    return _bisector(sample, tmp_path_factory.mktemp("scripted"), "host", ScriptedMachine)


@pytest.fixture(scope="session")
def host(sample, tmp_path_factory):
    """One machine for all tests, to keep its build tree warm. The host engine spares a container for each probe."""
    return _bisector(sample, tmp_path_factory.mktemp("host"), "host")


@pytest.fixture(params=["scripted", pytest.param("host", marks=pytest.mark.slow)])
def either(request):
    """Both machines in turn, for the few tests that hold the stand-in to what really happens."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def contained(podman, sample, tmp_path):
    bisector = _bisector(sample, tmp_path, "podman")
    yield bisector
    bisector.machine.clean_up()


@pytest.fixture
def probing():
    """Run `bisect` in this process, with a function of the prober in place of the search."""

    def run(bisector, commits, test, act, *more):
        def start(search):
            act(search._prober(search.question.good, "alone"))
            acted.append(True)

        acted, machine = [], bisector.machine
        with mock.patch.multiple(FailureSearch, start=start, finish=lambda _: None), _in_process(machine):
            bisector.bisect(commits, test, *more, code=None)
        assert acted

    return run


@contextmanager
def _in_process(machine):
    def run(command, *arguments, code):
        with mock.patch.dict("os.environ", machine.env, clear=True):
            main([str(word) for word in (command, *machine.options, *arguments)])

    with mock.patch.object(machine, "run", machine.run if isinstance(machine, ScriptedMachine) else run):
        yield
