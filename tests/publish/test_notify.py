"""Notifications, received by a real SMTP server and an HTTP server on loopback."""

import email
import email.policy
import json
import ssl
import subprocess
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from answers import CULPRIT, SUSPECT, write_answers
from lab import NOX, WEBHOOK_SECRET, case_file, free_port
from records import write_run
from torchrepro.model.record import WorkflowRun
from torchrepro.publish.notify import delivery
from torchrepro.publish.notify.notice import Notice, for_slack, for_teams
from torchrepro.report.model import Report
from torchrepro.util import web
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.web import Web

LOGIN = {"TORCHREPRO_SMTP_USERNAME": "ci", "TORCHREPRO_SMTP_PASSWORD": "pa55word"}
SLACK = ("--notify-webhook", "--webhook-format", "slack")


@pytest.fixture
def smtp(machine, tmp_path):
    box = SimpleNamespace(messages=[], logins=[], certificate=tmp_path / "cert.pem")
    servers = []

    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("nobody"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            box.messages.append(
                (envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.SMTP))
            )
            return "250 OK"

    def log_in(server, session, envelope, mechanism, login):
        box.logins.append((login.login, login.password))
        return AuthResult(success=True)

    def start(security):
        tls = {}
        if security != "none":
            make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
            key = tmp_path / "key.pem"
            subprocess.run([*make.split(), "-keyout", key, "-out", box.certificate], check=True, capture_output=True)
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(box.certificate, key)
            tls = {"ssl_context" if security == "tls" else "tls_context": context}
        port = free_port()
        servers.append(Controller(Handler(), "127.0.0.1", port, authenticator=log_in, auth_require_tls=False, **tls))
        servers[-1].start()
        settings = {"server": f"127.0.0.1:{port}", "security": security, "sender": "ci@example.invalid"}
        (machine.config / "services.yml").write_text(json.dumps({"smtp": settings}))
        return box

    yield start
    for server in servers:
        server.stop()


def test_a_red_night_reaches_both_through_nox(machine, sample, smtp, webhook):
    box = smtp("none")
    write_run(machine.home / "runs", {"test_a": "passed"}, sample.nights[-2])
    again = "torchrepro test --replay the-run"
    record = write_run(machine.home / "runs", {"test_a": "failed"}, sample.nights[-1], reproduce=again).document()
    to = ["a@example.invalid", "b@example.invalid"]
    options = ["--notify-email", *to, "--notify-webhook", "--webhook-format=teams", "--notify-on=new-failures"]
    done = machine.call(*NOX, "--verbose", "-s", "report", "--", *machine.options, *options, "--json")
    assert done.json["notifications"] == {"email": "sent", "webhook": "sent"}
    [(recipients, message)] = box.messages
    assert recipients == to
    assert message["Subject"].startswith("Failed: ")
    card = json.loads(webhook.posts[0])["attachments"][0]["content"]
    for text in (message.get_content(), "\n".join(block["inlines"][0]["text"] for block in card["body"])):
        assert all(part in text for part in (message["Subject"], record["reproduce"], record["failures"][0]["id"]))
    stored = [path.read_bytes() for path in machine.home.glob("runs/**/*") if path.is_file()]
    assert WEBHOOK_SECRET.encode() not in b"".join([done.output.encode(), *stored])


@pytest.mark.parametrize(
    ("security", "trusted_by"), [("starttls", "ca_bundle"), ("tls", "ca_bundle"), ("starttls", "SSL_CERT_FILE")]
)
def test_a_login_goes_only_to_a_verified_server(machine, smtp, security, trusted_by):
    box = smtp(security)
    write_run(machine.home / "runs", {"test_a": "passed"})
    machine.env |= LOGIN
    assert "CERTIFICATE_VERIFY_FAILED" in machine.run("report", "--notify-email", "a@example.invalid", code=3).stderr
    assert box.logins == box.messages == []
    if trusted_by == "ca_bundle":
        machine.configure(ca_bundle=str(box.certificate))
    else:
        machine.env[trusted_by] = str(box.certificate)
    done = machine.run("report", "--notify-email", "a@example.invalid", "nobody@example.invalid", code=3)
    assert "refused nobody@example.invalid" in done.stderr
    assert (box.logins, box.messages[0][0]) == ([(b"ci", b"pa55word")], ["a@example.invalid"])


def test_nothing_secret_travels_in_the_clear(machine, smtp, webhook, monkeypatch):
    box = smtp("none")
    machine.env |= {**LOGIN, "TORCHREPRO_SMTP_SECURITY": "starttls"}
    assert "STARTTLS" in machine.run("report", "--notify-email", "a@example.invalid", code=2).stderr
    for name, value in LOGIN.items():
        monkeypatch.setenv(name, value)
    for module in (delivery, web):
        monkeypatch.setattr(module, "is_loopback", lambda host: False)
    notice = Notice("Title", ["line"], "", True)
    with pytest.raises(UsageError, match="in the clear"):
        delivery.mail(Web(), notice, ["a@example.invalid"], machine.config)
    with pytest.raises(UsageError, match="not an https"):
        delivery.post(Web(), notice, webhook.url, "slack")
    assert box.logins == webhook.posts == []


def test_failures_exit_3_and_keep_the_url_secret(machine, webhook):
    write_run(machine.home / "runs", {"test_a": "passed"})
    webhook.statuses += [429, 404, 302]
    for words, options in {
        "HTTP 404": SLACK,
        "HTTP 302": SLACK,
        "--webhook-format": ["--notify-webhook"],
        "ConnectionRefusedError": [*SLACK, "--notify-webhook", f"http://127.0.0.1:{free_port()}/{WEBHOOK_SECRET}"],
        "InvalidURL": [*SLACK, "--notify-webhook", f"http://127.0.0.1:{WEBHOOK_SECRET}/"],
        "TORCHREPRO_SMTP_SERVER": ["--notify-email", "a@example.invalid"],
    }.items():
        done = machine.run("report", "--json", *options, code=3)
        assert (done.json["conclusion"], *done.json["notifications"].values()) == ("success", "failed")
        assert words in done.stderr
        assert WEBHOOK_SECRET not in done.output
    assert len(webhook.posts) == 3
    assert (
        WEBHOOK_SECRET
        not in machine.run("report", "--json", "--notify-webhook", f"htp:/{WEBHOOK_SECRET}", code=2).output
    )
    machine.run("report", "--notify-email", "a@example.invalid\nBcc: b@example.invalid", code=2)
    machine.run("report", "--notify-on", "always", code=2)


@pytest.mark.slow
def test_the_host_engine_keeps_the_url_from_tests(machine, upstream, webhook):
    body = "def test_it(self):\n    assert 'TORCHREPRO_WEBHOOK_URL' not in os.environ"
    machine.upstream, sha = upstream.path, upstream.commit({"test/test_env.py": case_file(body)})
    assert machine.test(sha, "--engine=host", "--build", "-i", "test_env")["counts"]["passed"] == 1
    stored = [path.read_bytes() for path in machine.home.glob("runs/**/*") if path.is_file()]
    assert WEBHOOK_SECRET.encode() not in b"".join(stored)


def test_only_old_failures_go_unannounced(machine, webhook, sample):
    def announced(statuses, night=-1, **fields):
        run = write_run(machine.home / "runs", statuses, sha=sample.nights[night], **fields)
        done = machine.inspect("report", run.record.id, *SLACK, "--notify-on", "new-failures", "--no-fail-on-error")
        return done["notifications"]["webhook"] != "not-needed" and webhook.posts.pop()

    assert "No report could be made" in (machine.run("report", *SLACK, code=2) and webhook.posts.pop())
    assert not announced({"test_a": "passed"}, night=0)
    assert "1 new failure" in announced({"test_a": "failed"}, night=-2)
    assert not announced({"test_a": "failed"})
    assert "The disk broke" in announced({"test_a": "failed"}, conclusion=Conclusion.ERROR, reason="The disk broke")
    assert "no record of shard 2" in announced({"test_a": "passed"}, shard=(1, 2))
    assert "build: failure" in announced({}, category="build", conclusion=Conclusion.FAILURE)
    assert webhook.posts == []


def test_output_stays_text(hostile_report):
    run, triage = hostile_report.jobs[0]
    triage.new[0].message = "<!channel> <at>all</at> [a](b)\r\nBcc: x"
    run.record.workflow_run = WorkflowRun("nightly", "javascript:alert(1)", "1", "1")
    notice = Notice.of(hostile_report)
    assert notice.link == ""
    assert all(line.isprintable() for line in notice.lines)
    slack = for_slack(notice)
    [literal] = slack["blocks"].pop()["elements"]
    assert (literal["type"], [part["type"] for part in literal["elements"]]) == ("rich_text_preformatted", ["text"])
    assert "<!channel>" in literal["elements"][0]["text"]
    assert "<" not in json.dumps(slack)
    assert {block["type"] for block in for_teams(notice)["attachments"][0]["content"]["body"]} == {"RichTextBlock"}


def test_a_huge_run_fits_and_no_command_is_cut(make_run):
    runs = [make_run("error", text="💥" * size) for size in (5000, *[40] * 200)]
    link = "http://127.0.0.1:9/org/repo/actions/runs/1"
    runs[0].record.workflow_run = WorkflowRun("nightly", link, "1", "1")
    notice = Notice.of(Report([(run, None) for run in runs]))
    assert {line.strip() for line in notice.lines if "paste" in line} == {runs[1].record.reproduce}
    assert "did not fit" in notice.lines[-1]
    for form in (for_slack, for_teams):
        assert link in json.dumps(form(notice))
        assert len(json.dumps(form(notice))) < 13_000


def test_the_address_tells_the_service():
    hosts = ["hooks.slack.com", "x.webhook.office.com", "x.environment.api.powerplatform.com", "slack.com.invalid"]
    assert list(map(delivery.service_at, hosts)) == ["slack", "teams", "teams", None]


def test_a_message_leads_with_the_culprit_which_is_news_once_even_for_an_old_failure(machine, webhook, sample):
    red = dict.fromkeys("abc", "failed")
    write_run(machine.home / "runs", red, sample.nights[1])
    run = write_run(machine.home / "runs", red, sample.nights[2])
    write_answers(
        machine, run, {"a": ("range", CULPRIT, SUSPECT), "b": ("suspect", SUSPECT), "c": ("culprit", CULPRIT)}
    )
    machine.run("report", *SLACK, "--notify-on=new-failures")
    message = json.loads(webhook.posts.pop())
    text, *links = (part["elements"][0] for part in message["blocks"][1]["elements"])
    assert message["text"].startswith("Failed: 1 culprit, 1 suspect")
    lines = text["text"].splitlines()
    assert lines[:4] == [
        "Culprit: cccccccccccc Fuse the add (#1234)",
        f"  {CULPRIT.pull_request}",
        "  broke test/test_x.py::T::c (cpu)",
        "Suspect (not confirmed): dddddddddddd Skip a copy (#77)",
    ]
    assert lines[6].startswith("Still open: test/test_x.py::T::a (cpu). The cause is among 2 commits")
    assert [line.split()[1:3] for line in lines[7:9]] == [["repro", run.record.id], ["bisect", run.record.id]]
    assert [link["url"] for link in links] == [CULPRIT.pull_request, SUSPECT.pull_request]

    write_run(machine.home / "runs", red, sample.nights[3])
    document = machine.inspect("report", *SLACK, "--notify-on=new-failures")
    assert (document["notifications"], "drafts" in document) == ({"webhook": "not-needed"}, False)
    machine.run("report", *SLACK)
    message = webhook.posts.pop()
    assert all(text in str(message) for text in ("Unchecked culprit: cccc", "may have broken", "unchecked since"))
