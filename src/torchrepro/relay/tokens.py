"""Verify the OIDC tokens by which GitHub Actions proves a job's identity.

A token is good for one result. Used tokens are remembered in memory only, so another instance of the Lambda, or one
that has just started, takes a token again until it expires.
"""

import hashlib
from time import monotonic, time
from typing import Any

import jwt
import msgspec

from torchrepro.relay.messages import Digits, Repository
from torchrepro.relay.web import Document, Refusal, setting

KEYS_MAX_AGE = 3600
REFRESH_INTERVAL = 60
_CLOCK_SKEW = 30


class Sender(msgspec.Struct, frozen=True):
    """The claims of a verified token."""

    repository: Repository
    exp: float
    jti: str  # The token's own id.
    run_id: Digits | None = None
    run_attempt: Digits | None = None
    ref: str = ""
    workflow_ref: str = ""

    @property
    def workflow(self) -> str:
        """The name of the workflow's file, such as nightly.yml."""
        return self.workflow_ref.partition("/.github/workflows/")[2].removesuffix(f"@{self.ref}")


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


def _parse_keys(data: bytes) -> dict[str | None, jwt.PyJWK]:
    try:
        return {key.key_id: key for key in jwt.PyJWKSet(msgspec.json.decode(data, type=_KeySet).keys).keys}
    except (jwt.PyJWTError, msgspec.DecodeError) as error:
        raise ValueError(error) from error


class Verifier:
    def __init__(self) -> None:
        self._keys = Document("GitHub's signing keys", _parse_keys)
        self._next_refresh = 0.0
        self._outage: str | None = None
        self._spent: dict[str, float] = {}  # When each token that was used expires.

    def spend(self, sender: Sender) -> None:
        """Remember that the sender's token has been used."""
        self._spent = {name: expiry for name, expiry in self._spent.items() if expiry + _CLOCK_SKEW >= time()}
        self._spent[sender.jti] = sender.exp

    def verify(self, authorization: str) -> Sender:
        """Check an Authorization header and return its claims, or raise a Refusal."""
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token.isascii():
            raise Refusal(401, "Send the job's OIDC token as `Authorization: Bearer TOKEN`.")
        issuer = setting("OIDC_ISSUER")
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") != "RS256":
                raise jwt.InvalidAlgorithmError("only RS256 is accepted")
            claims = jwt.decode(
                token,
                self._key(setting("OIDC_JWKS_URL", f"{issuer}/.well-known/jwks"), header.get("kid")),
                algorithms=["RS256"],
                audience=setting("AUDIENCE"),
                issuer=issuer,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp"]},
            )
            # Not the signature, which base64 can spell in several ways.
            signed = hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest()
            sender = msgspec.convert({"jti": signed, **claims}, Sender)
        except (jwt.PyJWTError, msgspec.ValidationError, RecursionError) as error:
            raise Refusal(401, f"The token is not valid: {str(error)[:200]}") from None
        if sender.jti in self._spent:
            raise Refusal(401, "The token has been used. Ask GitHub for a new one for each result.")
        return sender

    def _key(self, url: str, key_id: str | None) -> jwt.PyJWK:
        keys = self._keys.get(url, KEYS_MAX_AGE)
        # GitHub may have a new key, but anyone can make up an id, so these fetches are rationed.
        if key_id not in keys and monotonic() >= self._next_refresh:
            self._next_refresh, self._outage = monotonic() + REFRESH_INTERVAL, None
            try:
                keys = self._keys.get(url, 0)
            except Refusal as refusal:
                self._outage = str(refusal)
                raise
        if key_id in keys:
            return keys[key_id]
        if self._outage:
            raise Refusal(503, self._outage)
        raise jwt.InvalidTokenError("its key is not the issuer's")
