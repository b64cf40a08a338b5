import json
import shlex

import pytest
import yaml
from markdown_it import MarkdownIt

from crcr_server import serve_crcr
from lab import NOX, ROOT, TORCHREPRO

RESULT = {"status": "completed", "conclusion": "success", "delivery_id": "ab" * 20, "run_id": "77"}
ALLOWED = {"source_repo": "partner/backend", "forward_to_hud": True}


@pytest.fixture
def crcr():
    with serve_crcr() as server:
        yield server


@pytest.fixture
def receive(new_machine, crcr, tmp_path):
    files = {"GITHUB_EVENT_PATH": str(tmp_path / "event.json"), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    machine = new_machine(**crcr.env, **files, GITHUB_ACTIONS="true", GITHUB_RUN_ID="5", GITHUB_REPOSITORY="us/ci")

    def call(payload, command=(*TORCHREPRO, "receive", "--json"), code=0):
        (tmp_path / "event.json").write_text(json.dumps({"client_payload": payload}))
        return machine.call(*command, code=code)

    return call


def test_a_posted_result_reaches_the_hud_under_the_partners_name(post, github, receive, crcr):
    ours = "linux-rhel9.6-cuda13.0-py3.12-gcc11-x86_64 / build"
    times = {"started_at": "2026-03-01T10:00:00+02:00", "completed_at": "2026-03-01T09:00:00Z"}
    counts = {"passed": 5, "failed": 1, "skipped": 2}
    post(conclusion="failure", job_name=ours, event_type="periodic", run_id="1", test_results=counts, **times)
    receive(github.payload, (*NOX, "-s", "receive"))
    [body] = crcr.stored
    assert (body["event_type"], body["delivery_id"]) == ("periodic", "ab" * 20)
    expected = {
        "name": "external (partner/backend) / ci",
        "job_name": f"external (partner/backend) / {ours}",
        "conclusion": "failure",
        "url": "https://github.com/Partner/Backend/actions/runs/77",
        "run_id": "77",
        "run_attempt": "2",
        "started_at": "2026-03-01T08:00:00Z",
        "completed_at": "2026-03-01T09:00:00Z",
    }
    assert {key: body["workflow"][key] for key in expected} == expected
    assert counts.items() <= body["workflow"]["test_results"].items()


@pytest.mark.parametrize(
    "payload",
    [
        {"result": RESULT | ALLOWED, "relay": ALLOWED | {"forward_to_hud": False}},
        {"result": RESULT | {"conclusion": "skipped"}, "relay": ALLOWED},
        {"result": RESULT | {"status": "in_progress", "conclusion": None}, "relay": ALLOWED},
        {"result": RESULT | {"delivery_id": None}, "relay": ALLOWED},
        {**RESULT, **ALLOWED, "result": RESULT, "relay": ALLOWED},
    ],
    ids=["not allowed", "skipped", "unfinished", "no commit", "old form"],
)
def test_shown_but_not_forwarded(receive, crcr, payload):
    done = receive(payload)
    assert (done.json["hud"]["status"], crcr.requests) == ("withheld", [])
    assert "partner/backend" in done.stderr


@pytest.mark.parametrize(("answer", "status", "code"), [("ignored", "ignored", 0), (400, "failed", 3)])
def test_a_result_that_the_hud_did_not_store_is_a_warning(receive, crcr, answer, status, code):
    crcr.script.append(answer)
    done = receive({"result": RESULT, "relay": ALLOWED}, code=code)
    assert done.json["hud"]["status"] == status and "\n::warning::" in done.stderr


@pytest.mark.parametrize(
    "payload",
    [
        None,
        {"result": RESULT, "relay": ALLOWED | {"forward_to_hud": "true"}},
        {"result": RESULT, "relay": ALLOWED | {"source_repo": "a/b) / c"}},
        {"result": RESULT | {"conclusion": "##[error]planted"}, "relay": ALLOWED},
    ],
)
def test_the_payload_is_checked_again(receive, crcr, payload):
    done = receive(payload, code=2)
    assert not crcr.requests
    assert "planted" not in done.stderr.rpartition("::\n")[2] + done.stdout


def test_the_senders_text_stays_text(receive, tmp_path):
    name = "``` <img src=x> [link](https://example.invalid) @someone ::error::x"
    done = receive({"result": RESULT | {"job_name": name, "workflow_name": "```"}, "relay": ALLOWED})
    assert done.stderr.index("::stop-commands::") < done.stderr.index(name)
    blocks = MarkdownIt().parse((tmp_path / "summary.md").read_text())
    assert [block.type for block in blocks if "someone" in block.content] == ["fence"]


@pytest.mark.parametrize("is_there", [False, True], ids=["on our runners", "in the repository"])
def test_the_workflow_forwards_a_result_wherever_the_config_folder_is(receive, crcr, tmp_path, is_there):
    workflow = yaml.safe_load((ROOT / ".github/workflows/results-relay-receiver.yml").read_text())
    step, folder = workflow["jobs"]["receive"]["steps"][-1], tmp_path / "our config"
    variables = {
        "${{ vars.TORCHREPRO_CONFIG_DIR }}": folder,
        "${{ vars.CRCR_CALLBACK_URL }}": crcr.env["CRCR_CALLBACK_URL"],
    }
    if is_there:
        folder.mkdir()
        (folder / "services.yml").write_text("github: {server: https://github.example}")
    env = [f"{name}={variables[value]}" for name, value in (workflow["env"] | step.get("env", {})).items()]
    script = step["run"].replace("scripts/nox", shlex.join(map(str, NOX)))
    receive({"result": RESULT, "relay": ALLOWED}, ("env", *env, "bash", "-ec", script))
    assert [body["workflow"]["url"].startswith("https://github.example/") for body in crcr.stored] == [is_there]
