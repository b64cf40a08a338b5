"""The one HTTP client: whole answers or errors, errors that are safe to print, and where secrets may go."""

import logging

import pytest
from urllib3.util import Retry

from lab import free_port, serve_folder
from private_network import BEHIND_PROXY, PrivateNetwork, serve_answers
from torchrepro.util.errors import InfraError, TorchreproError, UsageError
from torchrepro.util.web import Downloader, NoAnswer, NotFound, Web, can_carry_secrets


@pytest.fixture(autouse=True)
def _no_pause_between_tries(monkeypatch):
    monkeypatch.setattr(Retry, "get_backoff_time", lambda self: 0)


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


def status_of(method, url, web=None, **options):
    with (web or Web()).call(method, url, timeout=5, **options) as response:
        return response.status_code


def test_a_read_is_tried_again_and_a_write_that_may_have_arrived_is_not():
    with serve_answers((502, "", {}), None) as server:
        assert status_of("POST", server.url, json={}) == 502
        with pytest.raises(NoAnswer, match="RemoteDisconnected"):
            status_of("POST", server.url, json={})
        server.answers.append((502, "", {}))
        assert status_of("GET", server.url) == 200
    assert [request.method for request in server.requests] == ["POST", "POST", "GET", "GET"]


def test_a_call_follows_no_redirect_and_takes_no_login_from_netrc(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve_answers((307, "", {"Location": "/elsewhere"})) as server:
        assert [status_of("POST", server.url, token=token) for token in ("token", None)] == [307, 200]
    assert [(sent.path, sent.headers["Authorization"]) for sent in server.requests] == [
        ("/", "Bearer token"),
        ("/", None),
    ]


def test_a_download_leaves_its_login_behind_at_a_redirect_to_another_server():
    with serve_answers() as storage, serve_answers((302, "", {"Location": storage.url})) as index:
        assert Downloader("").read(index.url.replace("://", "://me:mine@"), 9) == b"{}"
    assert ["Authorization" in server.requests[0].headers for server in (index, storage)] == [True, False]


def test_a_token_that_cannot_be_sent_is_not_quoted():
    with serve_answers() as server, pytest.raises(NoAnswer) as raised:
        status_of("POST", server.url, token="hidden\nhidden")
    assert (str(raised.value), raised.value.is_network_fault, server.requests) == ("ValueError", False, [])


def test_loopback_is_never_asked_through_the_proxy(monkeypatch):
    with serve_answers() as proxy, serve_answers() as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "nothing.invalid")
        assert status_of("POST", server.url, token="token") == 200
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


def test_the_bundle_vouches_for_a_proxy_that_has_tls_too(tmp_path, monkeypatch):
    with PrivateNetwork(tmp_path) as network, serve_answers() as server:
        monkeypatch.setenv("https_proxy", network.behind_tls(network.start_proxy()))
        monkeypatch.setenv("no_proxy", "nothing.invalid")
        url = network.behind_tls(server.url, BEHIND_PROXY)
        with pytest.raises(NoAnswer, match="ca_bundle"):
            status_of("POST", url)
        assert (status_of("POST", url, Web(network.ca)), len(network.tunnels)) == (200, 1)


def test_secrets_travel_only_under_tls_or_on_loopback():
    safe = ["https://example.invalid/a", "http://127.0.0.1:8/a", "http://[::1]/", "http://localhost"]
    unsafe = ["http://example.invalid", "http://127.0.0.1@example.invalid", "https://", "https://[", "ftp://localhost"]
    assert [url for url in safe + unsafe if can_carry_secrets(url)] == safe
