import pytest

from knobs import Bisector, write_upstream
from lab import Machine


def _bisector(sample, folder, engine):
    upstream = write_upstream(sample, folder / "upstream")
    machine = Machine(folder / "machine", upstream.path, {"TOSSES": str(folder / "tosses")})
    return Bisector(machine, upstream, upstream.git("rev-parse", "HEAD"), engine)


@pytest.fixture(scope="session")
def host(sample, tmp_path_factory):
    """One machine for all tests, to keep its build tree warm. The host engine spares a container for each probe."""
    return _bisector(sample, tmp_path_factory.mktemp("host"), "host")


@pytest.fixture
def contained(podman, sample, tmp_path):
    bisector = _bisector(sample, tmp_path, "podman")
    yield bisector
    bisector.machine.clean_up()
