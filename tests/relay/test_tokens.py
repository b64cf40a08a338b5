import hmac

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode


@pytest.mark.parametrize(
    "changes",
    [
        {"exp": 1_000_000},
        {"exp": None},
        {"nbf": 2**40},
        {"aud": "pytorch-cross-repo-ci-relay"},
        {"aud": None},
        {"iss": "https://issuer.invalid"},
        {"algorithm": "none"},
        {"algorithm": "RS512"},
        {"repository": None},
        {"run_id": "../1"},
    ],
    ids=str,
)
def test_a_bad_token_is_401(post, github, changes):
    assert post(github.token(**changes)).status == 401
    assert not github.allowlist.requests + github.dispatch.requests


def test_only_the_issuer_can_sign(post, github, rsa_keys):
    public = github.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    signed = base64url_encode(b'{"alg":"HS256","kid":"first"}') + b"." + github.token().split(".")[1].encode()
    with_public_key = signed + b"." + base64url_encode(hmac.digest(public, signed, "sha256"))
    for token in (with_public_key.decode(), github.token(rsa_keys[1]), "", "a.b.c", "\ud800"):
        assert post(token).status == 401
    assert post(event=github.event() | {"headers": None}).status == 401


def test_the_audience_and_key_address_are_settings(post, github, monkeypatch):
    monkeypatch.setenv("AUDIENCE", "ours")
    monkeypatch.setenv("OIDC_JWKS_URL", f"{github.url}/.well-known/jwks")
    monkeypatch.setenv("OIDC_ISSUER", f"{github.url}/enterprise")
    assert post(github.token(iss=f"{github.url}/enterprise")).status == 401
    assert post(github.token(iss=f"{github.url}/enterprise", aud="ours")).status == 200


@pytest.mark.parametrize("answer", [(500, b""), "drop", (200, b"<html>"), (200, b'{"keys": []}'), (200, b"[]")])
def test_a_key_server_outage_is_503_and_passes(post, github, answer):
    github.keys.answers.insert(0, answer)
    assert [post().status, post().status] == [503, 200]


def test_unknown_key_ids_cost_one_fetch_a_minute(post, github, clock, rsa_keys):
    assert {post(github.token(kid=f"made-up-{n}")).status for n in range(10)} == {401}
    assert len(github.keys.requests) == 2
    github.publish(second=rsa_keys[1])
    clock.now += 61
    assert post(github.token(rsa_keys[1], "second")).status == 200
    assert post().status == 401


def test_an_outage_spares_known_keys_and_does_not_blame_new_ones(post, github):
    github.keys.answers.append((500, b""))
    assert [post(github.token(kid=kid)).status for kid in ("new", "new", "first")] == [503, 503, 200]
    assert len(github.keys.requests) == 2
