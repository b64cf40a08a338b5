"""Everything that torchrepro asks for itself, on a network with a private CA and a proxy."""

import json

import pytest

from answers import CULPRIT, write_answers
from crcr_server import serve_crcr
from direct import context_of
from github_server import REPOSITORY, serve_github
from lab import TORCHREPRO
from private_network import BEHIND_PROXY, PrivateNetwork, serve_answers
from records import write_run
from torchrepro.github.artifacts import download
from torchrepro.images.wheel_index import published_versions
from torchrepro.model.record import WorkflowRun
from torchrepro.testing.fresh import disabled_tests
from torchrepro.util.errors import UsageError
from torchrepro.util.web import NoAnswer
from torchrepro.workspace.web import web_for_publishing

WEBHOOK = ("--notify-webhook", "--webhook-format=slack")


@pytest.fixture
def network(machine, tmp_path):
    with PrivateNetwork(tmp_path) as network:
        machine.env |= {"https_proxy": network.start_proxy(), "no_proxy": "nothing.invalid"}
        machine.configure(ca_bundle=str(network.ca))
        yield network


def test_the_hud_github_and_a_webhook_are_reached_with_the_bundle_of_the_runs_platform(machine, network, sample):
    workflow = WorkflowRun("Nightly", "https://example.invalid/runs/7", "7", "1")
    run = write_run(machine.home / "runs", {"a": "failed"}, sample.nights[1], workflow_run=workflow)
    write_answers(machine, run, {"a": ("culprit", CULPRIT)})
    with serve_crcr() as crcr, serve_github() as github, serve_answers() as webhook:
        settings = crcr.env | github.env | {"TORCHREPRO_WEBHOOK_URL": webhook.url}
        urls = {name: network.behind_tls(url, BEHIND_PROXY) for name, url in settings.items() if name.endswith("_URL")}
        machine.env |= settings | urls | {"GITHUB_RUN_ID": "7", "GITHUB_REPOSITORY": "a/b"}
        where = ("--config-dir", machine.config, "--upstream", machine.upstream, "--registry", "none")
        machine.call(*TORCHREPRO, "report", run.record.id, *where, "--hud", "--file-issues", REPOSITORY, *WEBHOOK)
    assert (len(crcr.stored), len(github.issues), len(webhook.requests)) == (1, 1, 1)
    assert set(network.tunnels) == {url.split("/")[2] for url in urls.values()}


def test_indexes_disabled_tests_and_artifacts_are_fetched_with_the_bundle(machine, network):
    index = '<a href="torch-2.14.0.dev20260819-py3-none-any.whl">wheel</a>'
    pages = (index, json.dumps({"test_a (__main__.T)": ["", []]}), json.dumps({"artifacts": []}))
    with serve_answers(*((200, page, {}) for page in pages)) as server:
        url = network.behind_tls(server.url, BEHIND_PROXY)
        machine.configure(wheel={"index": url})
        machine.env |= {"GITHUB_API_URL": url, "GITHUB_TOKEN": "token"}
        with context_of(machine, engine="host") as context:
            assert list(published_versions(context).values()) == ["2.14.0.dev20260819"]
            assert b"test_a" in disabled_tests(context, f"{url}/disabled.json")
            with pytest.raises(UsageError, match="has no artifact"):
                download(context, f"{url}/team/ci/actions/runs/1", "*", "")
    assert (len(server.requests), set(network.tunnels)) == (3, {url.split("/")[2]})


def test_without_the_bundle_nothing_is_sent_and_the_error_names_it(machine, network):
    machine.configure(ca_bundle=None)
    with serve_answers() as server, context_of(machine) as context, pytest.raises(NoAnswer, match="ca_bundle"):
        context.web.call("POST", network.behind_tls(server.url), timeout=5, token="token").__enter__()
    assert server.requests == []


def test_an_unusable_bundle_stops_a_download_but_not_a_notification(machine):
    machine.configure(ca_bundle="absent.pem")
    with context_of(machine) as context:
        with pytest.raises(UsageError, match="ca_bundle: cannot read"):
            _ = context.web
        assert [web_for_publishing(context).ca_bundle for _ in range(2)] == [None, None]
        (warning,) = context.progress.warnings
        assert "absent.pem" in warning
