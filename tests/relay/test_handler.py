import base64
import time

import pytest

from lab import ROOT
from torchrepro.relay import dispatch
from torchrepro.relay.allowlist import parse_allowlist


def test_the_body_cannot_speak_for_the_token_or_the_allowlist(post, github):
    github.allow("[partner/backend]")
    claimed = {"source_repo": "other/repo", "forward_to_hud": True}
    reply = post(**claimed, relay=claimed, run_id=1, job_name="tests", **{f"extra{n}": n for n in range(10)})
    relay = {"source_repo": "Partner/Backend", "forward_to_hud": False}
    assert (reply.status, reply.json) == (200, {"message": "Received.", **relay})
    result = {"status": "completed", "conclusion": "success", "delivery_id": "ab" * 20, "job_name": "tests"}
    [request] = github.dispatch.requests
    assert request.headers["Authorization"] == "Bearer dispatch-secret"
    assert request.json == {
        "event_type": "external-ci-result",
        "client_payload": {"result": result | {"run_id": "77", "run_attempt": "2"}, "relay": relay},
    }


@pytest.mark.parametrize(
    ("answers", "status", "tries"),
    [
        ([(500, b"")], 502, 3),
        (["hang"], 502, 3),
        ([(422, b"")], 502, 1),
        ([(403, b"")], 502, 1),
        ([(200, b"<html>")], 502, 1),
        ([(307, b"", ("Location", "/allowlist.yml"))], 502, 1),
        ([(429, b"", ("Retry-After", "60"))], 502, 1),
        ([(500, b""), "drop", (204, b"")], 200, 3),
    ],
    ids=str,
)
def test_dispatch_retries_what_can_succeed(post, github, monkeypatch, answers, status, tries):
    monkeypatch.setattr(dispatch, "TIMEOUT", 0.5)
    github.dispatch.answers = list(answers)
    assert (post().status, len(github.dispatch.requests)) == (status, tries)


def test_a_short_rate_limit_is_waited_out(post, github, clock):
    github.dispatch.answers.insert(0, (403, b"", ("Retry-After", "3")))
    assert (post().status, clock.pauses) == (200, [3])


def test_the_answer_comes_before_the_lambda_is_stopped(post, github):
    github.dispatch.answers = ["hang"]
    start = time.monotonic()
    assert (post(seconds=2).status, len(github.dispatch.requests)) == (502, 1)
    assert time.monotonic() - start < dispatch.TIMEOUT


@pytest.mark.parametrize(("name", "status"), [("GITHUB_TOKEN", 502), ("DISPATCH_REPO", 502), ("ALLOWLIST_URL", 503)])
def test_a_missing_setting_is_named(post, monkeypatch, name, status):
    monkeypatch.delenv(name)
    reply = post()
    assert reply.status == status and name in reply.json["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_base64_body_is_decoded(post, github, encoding):
    body = '{"status": "completed", "conclusion": "failure", "job_name": "größe"}'.encode(encoding)
    reply = post(raw=base64.b64encode(body).decode(), base64=True)
    assert reply.status == 200 and "delivery_id" in reply.json["message"]
    assert github.payload["result"]["job_name"] == "größe"


@pytest.mark.parametrize(
    "options",
    [
        *({"raw": raw} for raw in ("[]", '"text"', "null", "3", "", "{", "{}", "[" * 50_000)),
        {"raw": "not base64", "base64": True},
        {"padding": "x" * 60_000},
        {"status": "done"},
        {"status": "in_progress"},
        {"conclusion": None},
        {"conclusion": ["success"]},
        {"conclusion": "\ud800"},
        {"delivery_id": "ab" * 20 + "\n"},
        {"job_name": "a\n::error::b"},
        {"job_name": "x" * 201},
        {"workflow_name": "\u202eright to left"},
        {"test_results": {"passed": -1}},
        {"test_results": {"passed": True}},
        {"started_at": "2026-01-01T00:00:00"},
        {"started_at": "0001-01-01T00:00:00+05:00"},
        {"started_at": "2026-01-02T00:00:00Z", "completed_at": "2026-01-01T00:00:00Z"},
    ],
    ids=lambda options: ascii(options)[:50],
)
def test_a_bad_body_is_400(post, github, options):
    assert (post(**options).status, github.dispatch.requests) == (400, [])


@pytest.mark.parametrize(
    ("fields", "unfit"),
    [
        ({"delivery_id": "abc1234"}, "40 digits"),
        ({"delivery_id": ""}, "40 digits"),
        ({"event_type": "pull_request"}, "event_type"),
        ({"status": "in_progress", "conclusion": ""}, "not finished"),
        (dict.fromkeys(("event_type", "job_name", "workflow_name", "run_id", "run_attempt", "started_at"), ""), None),
    ],
    ids=str,
)
def test_what_partners_sent_to_the_old_relay_is_taken(post, github, fields, unfit):
    reply = post(**fields)
    assert (reply.status, len(github.dispatch.requests)) == (200, 1)
    assert unfit in reply.json["message"] if unfit else reply.json["message"] == "Received."


@pytest.mark.parametrize("claims", [{}, {"jti": None}], ids=str)
def test_a_token_is_good_for_one_result(post, github, claims):
    token = github.token(**claims)
    github.dispatch.answers.insert(0, (422, b""))
    assert [post(token).status for _ in range(3)] == [502, 200, 401]
    assert (post(token, conclusion="failure").status, post().status) == (401, 200)


def test_only_post_is_accepted(post):
    assert post(method="GET").status == 405


@pytest.mark.parametrize(
    ("entries", "forwards"),
    [
        ("[other/repo, PARTNER/backend]", False),
        ("[other/repo, {repo: PARTNER/backend, forward_to_hud: true}]", True),
        ("[{repo: partner/backend}]", False),
        ("[{repo: partner/backend, forward_to_hud: 'true'}]", False),
        ("[{repo: partner/backend, forward_to_hud: 1}]", False),
        ("[{repo: partner/backend, forward_to_hud: true}, partner/backend]", False),
        ("[{repo: partner/backend, forward_to_hud: true, refs: [refs/heads/main], workflows: [nightly.yml]}]", True),
        ("[{repo: partner/backend, refs: [refs/heads/release]}]", None),
        ("[{repo: partner/backend, workflows: [other.yml]}]", None),
        ("[partner/back, partner/backend2]", None),
        ("", None),
    ],
)
def test_both_forms_of_the_allowlist_are_read(post, github, entries, forwards):
    github.allow(entries)
    assert post().status == (403 if forwards is None else 200)
    sent = [request.json["client_payload"]["relay"]["forward_to_hud"] for request in github.dispatch.requests]
    assert sent == ([] if forwards is None else [forwards])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_allowlist_saved_on_windows_is_read(post, github, encoding):
    text = "allowed_repos:\r\n  - repo: partner/backend\r\n    forward_to_hud: true\r\n"
    github.allowlist.answers = [(200, text.encode(encoding))]
    assert post().json["forward_to_hud"] is True


@pytest.mark.parametrize(
    "answer",
    [
        "drop",
        (404, b"allowed_repos: [partner/backend]"),
        (200, b"<!DOCTYPE html>\n<html><body>Sign in</body></html>"),
        (200, b""),
        (200, b"\xff\x00"),
        (200, b"allowed_repos: partner/backend"),
        (200, b"allowed_repos: [{repo: partner/backend, refs: }]"),
        (200, b"allowed_repos: [{repo: partner/backend, ref: [refs/heads/release]}]"),
    ],
    ids=str,
)
def test_a_bad_allowlist_is_503_and_never_cached(post, github, answer):
    github.allowlist.answers.insert(0, answer)
    assert [post().status, post().status] == [503, 200]


def test_a_good_list_is_kept_for_15_minutes(post, github, clock):
    github.allowlist.answers.append((200, b"allowed_repos: []"))
    statuses = []
    for clock.now in (0, 899, 901):
        statuses.append(post().status)
    assert statuses == [200, 200, 403]


def test_the_log_has_the_cause_and_no_token(post, github, capsys):
    github.allowlist.answers.insert(0, (404, b""))
    token = github.token()
    assert [post(token).status, post(token).status] == [503, 200]
    log = capsys.readouterr().out
    assert "HTTP 404" in log and token not in log and "dispatch-secret" not in log


def test_the_shipped_allowlist_is_valid():
    assert parse_allowlist((ROOT / "config" / "rhel_allowlist.yml").read_bytes())
