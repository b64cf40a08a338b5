import pytest

from knobs import Bisector, write_upstream
from lab import Machine
from scripted import ScriptedMachine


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
