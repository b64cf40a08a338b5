"""The Lambda's entry point, for a function URL or an HTTP API.

It logs one JSON line for each request, and answers with one of these:

- 200: GitHub took the result. The body has `message`, `source_repo` and `forward_to_hud`. Other codes have `error`.
- 400: the body is not a JSON object, has a wrong value, or is too large.
- 401: the token is missing, not valid, or was used for an earlier result.
- 403: the allowlist does not admit this repository, ref or workflow.
- 405: the method is not POST.
- 502: GitHub did not take the result. Post again.
- 503: the allowlist or GitHub's keys cannot be read. Post again.

There is no rate limit. To set one, put the function behind an HTTP API with throttling.
"""

import base64
import json
from time import monotonic
from typing import Any

import msgspec

from torchrepro.relay.allowlist import decide, parse_allowlist
from torchrepro.relay.dispatch import dispatch
from torchrepro.relay.messages import Envelope, PartnerResult, read_result
from torchrepro.relay.tokens import Verifier
from torchrepro.relay.web import Document, Refusal, setting

ALLOWLIST_MAX_AGE = 900
MAX_BODY = 60_000
_MAX_SECONDS = 25


class Relay:
    """Handles requests. Lambda keeps an instance between calls, and with it the keys and the allowlist."""

    def __init__(self) -> None:
        self._verifier = Verifier()
        self._allowlist = Document("its allowlist", parse_allowlist)

    def __call__(self, event: dict[str, Any], context: Any) -> dict[str, Any]:
        # A second is kept back, so that the sender gets our answer and not Lambda's timeout.
        seconds = min(_MAX_SECONDS, context.get_remaining_time_in_millis() / 1000 - 1) if context else _MAX_SECONDS
        try:
            status, body, cause = 200, self._accept(event, monotonic() + seconds), None
        except Refusal as refusal:
            status, body, cause = refusal.status, {"error": str(refusal)}, refusal.__cause__
        print(json.dumps({"status": status, **body, "cause": cause and str(cause)}))
        headers = {"Content-Type": "application/json"} | ({"Allow": "POST"} if status == 405 else {})
        return {"statusCode": status, "headers": headers, "body": json.dumps(body)}

    def _accept(self, event: dict[str, Any], deadline: float) -> dict[str, Any]:
        if event.get("requestContext", {}).get("http", {}).get("method") != "POST":
            raise Refusal(405, "Only POST is accepted.")
        headers = {name.lower(): value for name, value in (event.get("headers") or {}).items()}
        sender = self._verifier.verify(headers.get("authorization", ""))
        if not (url := setting("ALLOWLIST_URL")):
            raise Refusal(503, "The relay lacks ALLOWLIST_URL. Tell its operator.")
        decision = decide(self._allowlist.get(url, ALLOWLIST_MAX_AGE), sender)
        # The HUD links to this run, so it is the token's and not the body's.
        result = msgspec.structs.replace(_read_body(event), run_id=sender.run_id, run_attempt=sender.run_attempt)
        dispatch(Envelope(result, decision), deadline)
        self._verifier.spend(sender)  # Only now, so that a sender may try again after an error.
        unfit = decision.forward_to_hud and result.unfit_for_hud
        message = f"Received, but not for the HUD: {unfit}." if unfit else "Received."
        return {"message": message, **msgspec.structs.asdict(decision)}


def _read_body(event: dict[str, Any]) -> PartnerResult:
    text = event.get("body") or ""
    try:
        data = base64.b64decode(text, validate=True) if event.get("isBase64Encoded") else text.encode()
        if len(data) > MAX_BODY:
            raise ValueError(f"it is larger than {MAX_BODY:,} bytes")
        # The standard parser also reads the byte order marks and UTF-16 that PowerShell writes.
        return read_result(json.loads(data))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Refusal(400, f"The body is not a valid result: {str(error)[:300]}") from None


lambda_handler = Relay()
