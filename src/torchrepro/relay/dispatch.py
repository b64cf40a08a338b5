"""Hand a result to the receiver workflow, as a repository_dispatch event.

The relay is deployed alone, so it calls GitHub by itself and not through github/client.py.
"""

from time import monotonic, sleep

import msgspec
import urllib3

from torchrepro.relay.messages import Envelope
from torchrepro.relay.web import TIMEOUT, Refusal, setting

PAUSES = (0.5, 1.0)


def dispatch(envelope: Envelope, deadline: float) -> None:
    """Send the event, and return only when GitHub has taken it.

    After a timeout it may arrive twice, which does no harm: the HUD stores it once.
    """
    repository, token = setting("DISPATCH_REPO"), setting("GITHUB_TOKEN")
    if not (repository and token):
        raise Refusal(502, "The relay lacks DISPATCH_REPO or GITHUB_TOKEN. Tell its operator.")
    url = f"{setting('GITHUB_API_URL').rstrip('/')}/repos/{repository}/dispatches"
    body = msgspec.json.encode({"event_type": "external-ci-result", "client_payload": envelope})
    headers = {
        "Authorization": f"Bearer {token}",
        "Accept": "application/vnd.github+json",
        "Content-Type": "application/json",
    }
    for pause in (*PAUSES, None):
        timeout = urllib3.Timeout(total=max(0.1, min(TIMEOUT, deadline - monotonic())))
        try:
            answer = urllib3.request("POST", url, body=body, headers=headers, timeout=timeout, retries=False)
        except urllib3.exceptions.HTTPError as error:
            problem, wait = type(error).__name__, 0.0
        else:
            if answer.status == 204:
                return
            problem, wait = f"HTTP {answer.status}", _least_wait(answer)
        if pause is None or monotonic() + max(pause, wait) >= deadline:
            break
        sleep(max(pause, wait))
    raise Refusal(502, f"GitHub did not take the result ({problem}). Try again later.")


def _least_wait(answer: urllib3.BaseHTTPResponse) -> float:
    """Return the seconds to wait before another try. They are infinite where another try cannot succeed."""
    can_pass = answer.status >= 500 or answer.status in (408, 429)
    asked = answer.headers.get("Retry-After", "")
    if asked.isdecimal() and (can_pass or answer.status == 403):  # GitHub's rate limits answer 403 too.
        return float(asked)
    return 0.0 if can_pass else float("inf")
