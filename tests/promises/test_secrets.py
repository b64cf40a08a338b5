"""No secret reaches anything that is stored or shown, and keeping it out changes no result."""

import shutil
import signal

import pytest

from lab import ROOT, TORCHREPRO, case_file, failed_ids, serve_folder
from torchrepro.config.loader import load_cells, load_config

PAT = "ghp_Qx7Lm2Zp9Rt4Vb8Nc3Kd6"
ON_HOST = ("--engine", "host")
FILES = {
    "test/test_fine.py": case_file("def test_a(self): print('test false')\ndef test_b(self): pass"),
    "test/test_tell.py": case_file("""
def test_tell(self):
    raise ValueError({name: value for name, value in os.environ.items() if name.startswith(("MY_", "HF_TOKEN"))})
"""),
    "test/test_wait.py": case_file("""
def test_a(self):
    open("test-reports/note.txt", "w").write(os.environ["HF_TOKEN"])
    self.assertTrue(os.path.exists(os.environ["GATE"]), os.environ["HF_TOKEN"])
def test_b(self):
    print("waiting", file=sys.__stderr__, flush=True)
    while not os.path.exists(os.environ["GATE"]): time.sleep(0.1)
"""),
}


@pytest.fixture
def box(upstream, new_machine):
    box = new_machine(upstream.path)
    box.sha = upstream.commit(FILES)
    box.configure(engine="host")
    return box


def holding(folder, *texts):
    files = (path for path in folder.rglob("*") if path.is_file() and "roots" not in path.parts)
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def test_the_shipped_config_is_stored_whole():
    for path in (ROOT / "config/platforms").glob("[!_]*.yml"):
        for cell in load_cells(path.stem):
            assert "not stored" not in repr(load_config(cell.name))
    for path in (ROOT / "config/suites").glob("[!_]*.yml"):
        assert "not stored" not in repr(load_config("rocm", None, path.stem))


@pytest.mark.parametrize(
    ("variable", "is_stored"),
    [
        *((text, True) for text in ("MY_FLAG=1", "TORCH_LOGS=+dynamo", "N=4096", "DTYPE=float64", "DATA=/mnt/sets")),
        ("USE_AUTH_TOKEN=false", True),
        *(
            (text, False)
            for text in ("X=hunter2", "DB_PIN=1234", f"TORCH_BOT={PAT}", "TORCH_URL=https://h/?sig=hunter2")
        ),
        ("http_proxy=me:hunter2@host:9", False),
        ("TEST_DB=hunter2", False),
        ("CUDA_LICENSE=hunter2", False),
    ],
)
def test_a_value_is_stored_only_when_it_is_known_to_be_harmless(machine, variable, is_stored):
    name, _, value = variable.partition("=")
    done = machine.run("test", "--category=cpu", "--sha", "ab" * 20, "--dry-run", "--json", "--env", variable)
    assert done.json["extra_env"] == [variable if is_stored else name]
    assert (done.json["steps"][0]["env"][name] == value) == is_stored
    assert is_stored or value not in done.output.replace(str(machine.path), "")


@pytest.mark.slow
def test_values_reach_the_steps_and_nothing_that_is_kept(box):
    command = ["sh", "-c", 'echo "with $MY_BUILD"; exec bash .ci/pytorch/build.sh', "https://me:in-command@host/"]
    config = {"env": {"HF_TOKEN": "in<&>config", "MY_MODE": "fast"}, "public_env": ["MY_SHOWN"]}
    box.configure(**config, build={"env": {"MY_BUILD": "in-build", "MY_SHOWN": "to-all"}, "command": command})
    box.env["GITHUB_STEP_SUMMARY"] = str(box.path / "summary.md")
    box.env["MY_INHERITED"] = PAT[::-1]
    (box.path / "none.json").write_text("{}")
    with serve_folder(box.path) as server:
        words = ("--env", f"MY_PAT={PAT}", "--env=MY_DB=in'\"typed", f"--disabled-tests={server}/none.json?t=in-query")
        done = box.run("test", "--category=cpu", "--sha", box.sha, "--build", "-i", "test_tell", *words, code=1)
    built, red = box.records()
    assert "with ***" in done.output and built["steps"][1]["env"]["MY_SHOWN"] == "to-all"
    assert red["failures"][0]["message"].count("'***'") == 4 and "'fast'" in red["failures"][0]["message"]
    shown = done.output + box.run("report", code=None).output + (box.path / "summary.md").read_text()
    hidden = (PAT[4:], ";config", ">config", "in-build", 'typed"', ";typed", '"typed', "in-query", "in-command")
    assert not holding(box.home / "runs", *hidden) + holding(box.home / "cache/host/images", *hidden)
    assert not [text for text in hidden if text in shown]

    box.configure(env={"HF_TOKEN": "a colleague's", "MY_MODE": "slow"})
    again = box.test(box.sha, "--replay", red["id"], "--env=MY_DB=another one", code=1)
    assert [line.partition(":")[0] for line in again["differences"]] == [
        "secrets",
        "the variable MY_MODE",
        "the variable MY_DB",
    ]
    assert "'slow'" in again["failures"][0]["message"] and "MY_PAT" not in again["failures"][0]["message"]

    copy = shutil.copytree(box.home / "runs" / red["id"], box.path / "theirs")
    stranger = box.test(box.sha, "--replay", copy, *ON_HOST, code=1)
    assert "ValueError: {'MY_INHERITED': '***'}" in stranger["failures"][0]["message"]
    assert "the variable HF_TOKEN: <not stored: env> then, unset here" in stranger["differences"]


@pytest.mark.slow
def test_a_secret_in_an_older_record_is_used_and_not_stored_again(box):
    first = box.test(box.sha, "--build", "-i", "test_tell", "--env=MY_X=1", code=1)
    path = box.home / "runs" / first["id"] / "run.json"
    path.write_text(path.read_text().replace("MY_X=1", f"MY_PAT={PAT}").replace('"MY_X": "1"', f'"MY_PAT": "{PAT}"'))
    again = box.test(box.sha, "--replay", first["id"], code=1)
    assert "{'MY_PAT': '***'}" in again["failures"][0]["message"] and again["differences"] == []
    assert holding(box.home / "runs", PAT) == [path]


def test_untrusted_code_and_a_toolchain_get_no_value_that_may_be_a_secret(machine):
    words = ("--sha", "ab" * 20, "--dry-run")
    machine.configure(env={"MY_MODE": "fast"}, toolchain={"args": {"PROXY": "http://me:hunter2@host"}})
    assert "public_env" in machine.run("test", "--category=cpu", "--untrusted", *words, code=2).stderr
    refused = machine.run("build", *words, code=2).output
    assert "toolchain.args.PROXY" in refused and "hunter2" not in refused
    machine.configure(public_env=["MY_MODE"])
    assert "MY_MODE=fast" in machine.run("test", "--category=cpu", "--untrusted", *words).output


@pytest.mark.slow
def test_masking_changes_no_result_and_no_id(box):
    plain = box.test(box.sha, "--build", "-i", "test_fine", "test_tell", code=1)
    words = ("--env=DB_PASSWORD=test", "--env=USE_AUTH_TOKEN=false", "--env=MY_KEY=items", "--env=A_KEY=testcase")
    masked = box.test(box.sha, "-i", "test_fine", "test_tell", *words, code=1)
    assert masked["counts"] == plain["counts"] and failed_ids(masked) == failed_ids(plain)
    assert "{'MY_KEY': '***'}" in masked["failures"][0]["message"]


@pytest.mark.slow
def test_a_kill_leaves_nothing_unmasked_in_the_run_and_loses_no_failure(box):
    box.run("build", "--sha", box.sha)
    words = (f"--env=HF_TOKEN={PAT}", "--env=DB_PASSWORD=test", f"--env=GATE={box.path / 'gate'}")
    with box.started(
        *TORCHREPRO, "test", *box.options, "--category=cpu", "--sha", box.sha, "-i", "test_wait", *words
    ) as job:
        box.wait_for_log(b"waiting")  # The test's name would not do: it is listed before the first test runs.
        assert list(box.home.glob("live/**/note.txt"))
        job.send_signal(signal.SIGKILL)
    assert not holding(box.home / "runs", PAT)
    box.run("finish")
    assert [path.read_text() for path in box.home.glob("runs/*/reports/*/note.txt")] == ["***"]
    assert not holding(box.home, PAT)
    (box.path / "gate").touch()
    resumed = box.run("test", "--resume", box.records()[-1]["id"], *words, "--json", code=1).json
    assert failed_ids(resumed) == ["test/test_wait.py::T::test_a"]


@pytest.mark.slow
def test_a_login_in_a_check_reaches_it_and_is_not_kept(box, upstream):
    bad = upstream.commit({"marker": ""})
    script = 'echo "$0"; [ "$0" = "https://me:hunter2@host/a?sig=in-query" ] && [ ! -e marker ]'
    (box.path / "check.sh").write_text(script.replace("$0", "$1"))
    check = ("--file=check.sh", "--command", "sh check.sh 'https://me:hunter2@host/a?sig=in-query'")
    done = box.run("bisect", "--good", box.sha, "--bad", bad, *check, "--json", code=None)
    assert done.json["results"][0]["verdict"] == "culprit"
    assert [path.suffix for path in holding(box.home, "hunter2", "in-query")] == [".tar"]  # The check's own file.
    assert "hunter2" not in done.output and "in-query" not in done.output


def test_an_image_with_a_login_is_not_pushed(podman, machine, sample, registry_server, repository):
    machine.env |= registry_server.env
    ref = machine.run("build", "--sha", sample.nights[-2], "--json").json["image"]["ref"]
    container = machine.podman("create", ref)
    try:
        change = "--change=ENV https_proxy=http://me:hunter2@127.0.0.1:9"
        image = machine.podman("commit", "--quiet", change, container).split()[-1]
    finally:
        machine.podman("rm", container)
    try:
        words = ("--image", image, "-i", "test_torch", "--push", "--registry", repository)
        done = machine.run("test", "--category=cpu", "--sha", sample.nights[-2], *words, code=None)
    finally:
        machine.podman("rmi", "--no-prune", image)
    assert done.code and "holds a login in its variable https_proxy" in done.stderr
    assert "hunter2" not in done.output and registry_server.tags(repository) == []
