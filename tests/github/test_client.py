"""The client of GitHub's API: its token, paging, rate limits and errors."""

import time

import pytest

from private_network import serve_answers
from torchrepro.github import client
from torchrepro.github.client import GitHub, NoToken, Refused
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import Web


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "ghs_secret")
    monkeypatch.delenv("GH_TOKEN", raising=False)
    with serve_answers() as server:
        yield server


@pytest.fixture
def github(server):
    return GitHub(Web(), server.url)


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(client.time, "sleep", lambda seconds: pauses.append(seconds) if seconds else None)
    return pauses


def next_page(url):
    return {"Link": f'<{url}>; rel="next"'}


def test_the_token_comes_from_either_variable_and_never_travels_in_the_clear(server, monkeypatch):
    with pytest.raises(UsageError, match="in the clear"):
        GitHub(Web(), "http://github.invalid")
    monkeypatch.setenv("GITHUB_TOKEN", "")
    with pytest.raises(NoToken):
        GitHub(Web(), server.url)
    monkeypatch.setenv("GH_TOKEN", " other\n")
    GitHub(Web(), server.url).get("/a", dict)
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer other"]


def test_every_page_is_read(server, github):
    server.answers += [(200, "[1, 2]", next_page(f"{server.url}/second")), (200, "[3]", {})]
    assert list(github.pages("/list", list[int], {"state": "open"})) == [[1, 2], [3]]
    assert [request.path for request in server.requests] == ["/list?state=open&per_page=100", "/second"]


def test_a_list_that_cannot_be_read_to_its_end_is_an_error(server, github, monkeypatch):
    with serve_answers() as other:
        server.answers.append((200, "[]", next_page(f"{other.url}/second")))
        with pytest.raises(InfraError, match="next page is elsewhere"):
            list(github.pages("/list", list))
    assert other.requests == []
    monkeypatch.setattr(client, "_MAX_PAGES", 2)
    server.answers += [(200, "[]", next_page(f"{server.url}/more"))] * 2
    with pytest.raises(InfraError, match="over 200 items"):
        list(github.pages("/list", list))


@pytest.mark.parametrize(
    ("answer", "wait"),
    [
        ((403, "", {"retry-after": "7"}), 7),
        ((429, "", {}), 60),
        ((403, '{"message": "You have exceeded a secondary rate limit."}', {}), 60),
        ((403, "", {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1"}), 1),
    ],
)
def test_a_short_rate_limit_is_waited_out_but_not_for_ever(server, github, pauses, answer, wait):
    server.answers += [answer, (201, '{"number": 1}', {})]
    assert (github.write("POST", "/issues", {}, dict), pauses) == ({"number": 1}, [wait])
    server.answers += [answer] * 3
    with pytest.raises(InfraError, match="rate limit is used up"):
        github.get("/issues", dict)


def test_a_long_rate_limit_says_when_to_come_back(server, github, pauses):
    server.answers.append((403, "", {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 570)}))
    with pytest.raises(InfraError, match="Try again in 10 min"):
        github.get("/issues", dict)
    assert pauses == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, '{"message": "Bad credentials"}', {}), "with 401. Bad credentials"),
        ((403, "", {}), "permissions"),
        ((502, "", {}), "with 502"),
        ((307, "", {"Location": "/moved"}), "as it is called now"),
        ((201, "<html>", {}), "did not answer as GitHub does"),
        (None, "Cannot reach"),
    ],
)
def test_a_write_that_fails_is_not_repeated_and_the_error_lacks_the_token(server, github, answer, words):
    server.answers.append(answer)
    with pytest.raises(InfraError, match=words) as raised:
        github.write("POST", "/issues", {"title": "a"}, dict)
    assert ("ghs_" in str(raised.value), len(server.requests)) == (False, 1)


def test_a_move_is_followed_only_when_allowed_and_only_within_the_api(server, github):
    following = GitHub(Web(), server.url, follows_moves=True)
    with serve_answers() as other:
        for asker, target in ((github, server.url), (following, other.url)):
            server.answers.append((301, "", {"Location": f"{target}/new"}))
            with pytest.raises(Refused):
                asker.get("/old", dict)
    server.answers.append((301, "", {"Location": "/new"}))
    assert following.get("/old", dict) == {}
    assert ([request.path for request in server.requests], other.requests) == (["/old"] * 3 + ["/new"], [])


def test_storage_is_asked_without_the_token(server, github, tmp_path):
    server.answers += [(302, "", {"Location": "/storage"}), (200, "zip", {})]
    github.download("/zip", tmp_path / "file", 3)
    assert (tmp_path / "file").read_text() == "zip"
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer ghs_secret", None]
