"""Send a notice by e-mail or to a webhook.

The webhook's URL and the SMTP password are secrets. No error from here holds either, and they travel unencrypted only
to loopback. Errors about the webhook call it "it", as the caller names it first.
"""

import os
import re
import smtplib
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from pathlib import Path
from urllib.parse import urlsplit

from torchrepro.config.services import Smtp, load_services
from torchrepro.publish.notify.notice import Notice, for_slack, for_teams
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import EMAIL_PATTERN, first_line
from torchrepro.util.web import NoAnswer, Web, can_carry_secrets, is_loopback

_TIMEOUT = 20
_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_DOMAINS = {
    "slack": (".slack.com", ".slack-gov.com"),
    "teams": (".webhook.office.com", ".logic.azure.com", ".powerplatform.com"),
}
_BUSY = (429, 502, 503, 504)


def service_at(host: str) -> str | None:
    """Tell from a webhook's host whether it is "slack" or "teams"."""
    return next((name for name, domains in _DOMAINS.items() if host.endswith(domains)), None)


def post(web: Web, notice: Notice, url: str, service: str | None) -> None:
    """Send the notice to a webhook. An empty `url` is read from the environment."""
    url = url or os.environ.get("TORCHREPRO_WEBHOOK_URL", "").strip()
    fix = "Set TORCHREPRO_WEBHOOK_URL to the https:// address that Teams or Slack gave you."
    if not can_carry_secrets(url):
        raise UsageError("Its URL is not an https:// address." if url else "It has no URL.", fix)
    service = service or service_at(urlsplit(url).hostname or "")
    if not service:
        raise UsageError("Its address is not one of Teams or Slack.", "Add --webhook-format teams or slack.")
    try:
        status = _post(web, url, for_slack(notice) if service == "slack" else for_teams(notice))
    except NoAnswer as error:
        raise InfraError(f"It cannot be reached: {error}.", f"Check the network. {fix}") from None
    if not 200 <= status < 300:
        raise InfraError(f"It answered with HTTP {status}.", "Check that it still exists, and --webhook-format.")


def _post(web: Web, url: str, message: object) -> int:
    """Send the message and return the status. It is sent again only if the service answers that it is busy."""
    for pause in (0, 1, 3):
        time.sleep(pause)
        with web.call("POST", url, json=message, timeout=_TIMEOUT) as answer:
            status = answer.status_code
        if status not in _BUSY:
            break
    return status


def _setting(smtp: Smtp, key: str, pattern: str, expected: str) -> str:
    """Read and check an SMTP setting. Its variable wins over its key in services.yml."""
    variable = f"TORCHREPRO_SMTP_{key.upper()}"
    value: str = os.environ.get(variable, "").strip() or getattr(smtp, key)
    if not re.fullmatch(pattern, value, re.ASCII):
        cause = f"The SMTP {key} is {'not valid' if value else 'not set'}."
        raise UsageError(cause, f"Set {variable}, or smtp.{key} in services.yml, to {expected}.")
    return value


def _email(notice: Notice, sender: str, recipients: Sequence[str]) -> EmailMessage:
    message = EmailMessage()
    message["Subject"] = notice.title
    message["From"] = sender
    message["To"] = ", ".join(recipients)
    message["Date"] = formatdate()
    message["Message-ID"] = make_msgid(domain=sender.partition("@")[2])
    message["Auto-Submitted"] = "auto-generated"
    message.set_content("\n".join([notice.title, notice.link, "", *notice.lines]), cte="quoted-printable")
    return message


def mail(web: Web, notice: Notice, recipients: Sequence[str], config_dir: Path | None) -> None:
    """Send the notice by e-mail. The server's certificate is always verified."""
    smtp = load_services(config_dir).smtp
    server = _setting(smtp, "server", r"([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?", "HOST or HOST:PORT")
    security = _setting(smtp, "security", "|".join(_PORTS), "starttls, tls or none")
    sender = _setting(smtp, "sender", EMAIL_PATTERN, "an address such as ci@example.com")
    username = _setting(smtp, "username", "[ -~]*", "a name in ASCII")
    password = os.environ.get("TORCHREPRO_SMTP_PASSWORD", "")
    if bool(username) != bool(password) or not password.isascii():
        fix = "Set both TORCHREPRO_SMTP_USERNAME and TORCHREPRO_SMTP_PASSWORD, or neither."
        raise UsageError("A login needs a username and a password, in ASCII.", fix)
    message = _email(notice, sender, recipients)
    try:
        parts = urlsplit(f"//{server}")
        host, port, trust = parts.hostname or "", parts.port or _PORTS[security], web.tls_context()
        if username and security == "none" and not is_loopback(host):
            raise UsageError("The login would travel in the clear.", "Set the SMTP security to starttls or tls.")
        if security == "tls":
            client: smtplib.SMTP = smtplib.SMTP_SSL(host, port, timeout=_TIMEOUT, context=trust)
        else:
            client = smtplib.SMTP(host, port, timeout=_TIMEOUT)
        with closing(client):
            if security == "starttls":
                client.starttls(context=trust)
            if username:
                client.login(username, password)
            refused = client.send_message(message, sender, list(recipients))
            with suppress(OSError):  # The message is already accepted.
                client.quit()
    except (OSError, ValueError) as error:
        words = str(error).replace(password, "***") if password else str(error)
        raise InfraError(f"{server}: {first_line(words, 300)}", "Check the SMTP settings.") from None
    if refused:
        raise InfraError(f"{server} refused {', '.join(refused)}, and accepted the rest.", "Check the address.")
