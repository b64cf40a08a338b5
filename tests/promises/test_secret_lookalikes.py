"""A secret inside a harmless setting or a mistyped line stays out, and a name is not taken for a secret."""

import pytest

from lab import case_file, failed_ids
from torchrepro.cli.remote.secrets import secrets_to_send
from torchrepro.config.loader import load_config
from torchrepro.options.values import command
from torchrepro.util.errors import UsageError
from torchrepro.util.masking import tokens_in

TOKEN = "ghp_Qx7Lm2Zp9Rt4Vb8Nc3Kd6"

ENDS = ("--good", "ab" * 20, "--bad", "cd" * 20, "--dry-run")


@pytest.mark.parametrize(
    ("variable", "is_stored"),
    [
        ("CMAKE_ARGS=-DUSE_X=1 -DLICENSE_KEY:STRING=hunter2", False),
        ("PYTEST_ADDOPTS=-x --db-password hunter2", False),
        ("TORCH_STORE=me:hunter2@host", False),
        ("TORCH_HUB_TOKEN=hunter22", False),
        ("TORCH_HUB_AUTH_HEADER=hunter2-abc", False),
        ("TRITON_API_KEY_2=hunter2", False),
        ("AMD_CREDS=hunter2", False),
        ("NCCL_SOCKET_IFNAME=br-hunter2", True),
        ("CMAKE_ARGS=-DUSE_AUTH_TOKEN=OFF -DMODE=hunter2", True),
        ("PYTEST_ADDOPTS=-k TestTorchDeviceTypeCPU --sort-key hunter2", True),
    ],
)
def test_a_setting_that_holds_a_secret_is_not_stored(machine, variable, is_stored):
    done = machine.run("test", "--category=cpu", "--sha", "ab" * 20, "--dry-run", "--json", "--env", variable)
    assert ("hunter2" in done.output) == is_stored


@pytest.mark.parametrize(
    "line",
    [
        "sh -c 'HF_TOKEN=hunter2 python x.py | tail'",
        "python x.py --hf-token=hunter2",
        "curl -H 'Authorization: Bearer hunter2' localhost",
    ],
)
def test_a_check_that_spells_out_a_secret_is_refused(machine, line):
    refused = machine.run("bisect", *ENDS, "--command", line, code=2).output
    assert "--env" in refused and "hunter2" not in refused


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN=hunter2 python x.py",
        "sh -c 'python x.py --token \"$HF_TOKEN\" --pad-token endoftext --password-file notes'",
        'python -c \'TOKEN=os.getenv("X"); f(pad_token="endoftext")\'',
    ],
)
def test_a_check_that_only_speaks_of_a_secret_is_taken(line):
    assert command(line) == line


@pytest.mark.parametrize("option", ["--command", "--test"])
def test_a_mistyped_line_is_not_quoted_with_its_variables(machine, option):
    refused = machine.run("bisect", *ENDS, option, "MY_DB=hunter2 python test/test_nn.py 'x", code=2).output
    assert "No closing quotation" in refused and "hunter2" not in refused


def test_a_token_in_place_of_a_name_is_not_quoted(machine):
    refused = machine.run("test", "--category=cpu", "--dry-run", "--env", TOKEN, code=2).output
    assert "NAME=VALUE" in refused and TOKEN[4:] not in refused


def test_a_variable_in_place_of_a_name_is_not_quoted_with_its_value(machine):
    machine.configure(secrets={"tests": ["HF_TOKEN=hunter2"]})
    refused = machine.run("build", "--dry-run", code=2).output
    assert "HF_TOKEN" in refused and "hunter2" not in refused


@pytest.mark.parametrize("line", ["env: {MY_DB: *hunter2}", "env: {MY_DB: !hunter2!a b}", f"ca_bundle: a\n{TOKEN}: 1"])
def test_a_config_error_does_not_quote_what_may_be_a_secret(tmp_path, line):
    (tmp_path / "platforms").mkdir()
    (tmp_path / "platforms/mine.yml").write_text(f"extends: cuda\n{line}\n")
    with pytest.raises(UsageError, match=r"mine.yml:\d") as raised:
        load_config("mine", tmp_path)
    assert "hunter2" not in str(raised.value) and TOKEN[4:] not in str(raised.value)


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "hunter2"],
        ["--token=hunter2"],
        ["sh", "-c", "API_KEY='hunter2' make --password hunter2"],
        ["api_key=hunter2"],
        ["--settings", '{"user": "ci", "token": "hunter2"}'],
    ],
)
def test_a_secret_in_a_config_s_command_is_in_no_record(machine, words):
    machine.configure(build={"command": ["make", *words]}, categories={"cpu": {"args": words}})
    done = machine.run("build", "--sha", "ab" * 20, "--dry-run", "--json")
    (step,) = (step for step in done.json["steps"] if step["kind"] == "compile")
    assert "hunter2" not in done.output and "<not stored: build.command" in step["command"] and step["withheld"]


@pytest.mark.parametrize("word", ["--token=hunter2", "https://me:hunter2@example.invalid/x"])
def test_untrusted_code_gets_no_secret_of_a_config_s_command(machine, word):
    machine.configure(build={"command": ["make", word]})
    refused = machine.run("build", "--sha", "ab" * 20, "--dry-run", "--untrusted", code=2).output
    assert "secrets" in refused and "hunter2" not in refused


def test_a_secret_in_a_config_s_command_is_not_sent_to_another_host_unasked(tmp_path):
    (tmp_path / "platforms").mkdir()
    (tmp_path / "platforms/mine.yml").write_text("extends: cuda\nbuild: {command: [make, --token, hunter2]}\n")
    with pytest.raises(UsageError, match="--send-secret command"):
        secrets_to_send("build", {"config_dir": tmp_path, "on": "box"})


@pytest.mark.slow
def test_a_secret_in_the_build_command_reaches_it_and_is_masked(machine, sample):
    script = "import sys; sys.exit(f'got {sys.argv[2]} {sys.argv[2][::-1]}')"
    machine.configure(engine="host", build={"command": ["python", "-c", script, "--token", "hunter2"]})
    machine.run("build", "--sha", sample.nights[-1], code=1)
    kept = b"".join(path.read_bytes() for path in (machine.home / "runs").rglob("*") if path.is_file())
    assert b"got *** 2retnuh" in kept and b"hunter2" not in kept


@pytest.mark.parametrize("name", ["TestTorchDeviceTypeCPU", "TestTorchDlPackCPU", "AdaptiveAvgPool2d"])
def test_a_class_name_is_no_token(name):
    assert not tokens_in(name)


@pytest.mark.slow
def test_a_variable_that_names_a_test_leaves_its_id_whole(upstream, new_machine):
    body = 'def test_AdaptiveAvgPool2d(self): raise ValueError(os.environ["MY_ARGS"][8:], os.environ["SSHPASS"])'
    box, sha = new_machine(upstream.path), upstream.commit({"test/test_one.py": case_file(body)})
    box.configure(engine="host")
    words = ("--env=MY_MODULE=AdaptiveAvgPool2d", "--env=MY_ARGS=--token=hunter2", "--env=SSHPASS=sesame")
    red = box.test(sha, "--build", "-i", "test_one", *words, code=1)
    assert failed_ids(red) == ["test/test_one.py::T::test_AdaptiveAvgPool2d"]
    assert "('***', '***')" in red["failures"][0]["message"]
