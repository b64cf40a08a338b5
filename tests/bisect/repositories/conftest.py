from unittest import mock

import pytest

from projects import new_project, offline


@pytest.fixture
def project(tmp_path):
    return new_project(tmp_path / tmp_path.name[-25:])  # Its name keeps its runs apart from other tests'.


@pytest.fixture
def box(host, wheels):
    """The shared machine, on which pip needs no index."""
    with mock.patch.dict(host.machine.env, offline(wheels)):
        yield host
