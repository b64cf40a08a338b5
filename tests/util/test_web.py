"""The one downloader: whole answers or errors, and errors that are safe to print."""

import logging

import pytest

from lab import free_port, serve_folder
from torchrepro.util.errors import InfraError, TorchreproError, UsageError
from torchrepro.util.web import Downloader, NotFound


@pytest.fixture
def server(tmp_path):
    (tmp_path / "file").write_bytes(b"12345")
    with serve_folder(tmp_path) as url:
        yield url


def test_an_answer_is_whole_or_an_error(server, tmp_path):
    downloader = Downloader("Try again.")
    downloader.save(f"{server}/file", tmp_path / "copy", 5)
    assert downloader.read(f"{server}/file", 5) == (tmp_path / "copy").read_bytes() == b"12345"
    with pytest.raises(UsageError, match="larger than the limit"):
        downloader.read(f"{server}/file", 4)


@pytest.mark.parametrize(("path", "error"), [("/file", UsageError), ("/absent", NotFound), (None, InfraError)])
def test_no_error_or_log_shows_a_login_or_a_query(server, caplog, path, error):
    caplog.set_level(logging.DEBUG)
    url = server + path if path else f"http://127.0.0.1:{free_port()}/refused"
    with pytest.raises(TorchreproError) as raised:
        Downloader("Try again.").read(url.replace("://", "://me:hidden@hidden@") + "?signature=hidden", 1)
    assert (type(raised.value), raised.value.fix) == (error, "Try again.")
    assert url in raised.value.cause
    assert "hidden" not in raised.value.cause + caplog.text
