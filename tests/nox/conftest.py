import textwrap

import pytest

from lab import NOX, ROOT


@pytest.fixture
def nox_with(machine):
    """Gives the command line of nox on a noxfile that has these sessions after ours."""
    (machine.path / "scripts").symlink_to(ROOT / "scripts")

    def extend(sessions):
        noxfile = machine.path / "noxfile.py"
        noxfile.write_text(f"{(ROOT / 'noxfile.py').read_text()}\n{textwrap.dedent(sessions)}")
        return (*NOX[:-1], noxfile)

    return extend
