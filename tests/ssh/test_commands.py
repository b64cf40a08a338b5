"""Commands that run on a box, through a real sshd, and what comes back to the laptop."""

import json
import os
import pty
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from lab import INVOKE, NOX, ROOT, TORCHREPRO, case_file, failed_ids
from published_index import asserts
from records import write_run
from ssh_server import HOST, can_hide_folders
from torchrepro.cli.invocation import Invocation
from torchrepro.cli.parser import parse_command
from torchrepro.cli.remote.request import Order
from torchrepro.cli.results import Result
from torchrepro.model.progress import Progress
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.workspace.workspace import Workspace

ODD = """it's "$(touch made-by-a-shell)" `id` ; *"""
ON_THE_HOST = ("--engine", "host")


def test_a_replay_from_the_commit_alone_and_a_fix_from_the_laptop(
    new_machine, new_pair, sample, upstream, registry_server, repository
):
    good, bad = sample.nights[-2:]
    ci = new_machine(sample.path, **registry_server.env, GITHUB_EVENT_NAME="schedule")
    ci.configure(registry=repository, categories={"cpu": {"critical": ["test_autograd", "test_nn"]}})
    ci.run("nightly", "--sha", good, "--categories=cpu", "--push")
    original = ci.inspect("nightly", "--categories=cpu", "--push", code=1)["runs"][1]
    pair = new_pair()
    laptop = pair.laptop
    pair.box.env |= registry_server.env
    pair.log_in()  # podman's mounts must be those of the other tests' podman.
    laptop.configure(registry=repository)

    done = laptop.call(*NOX, "-s", "tests-cpu", "--", *laptop.options, "--sha", bad[:7], "--on", HOST, "--json", code=1)
    replayed = done.json
    assert (replayed["replay_of"], replayed["differences"]) == (original["id"], [])
    assert failed_ids(replayed) == list(sample.culprits)
    assert "| FAILED" in done.stderr
    assert Path(replayed["path"]) == laptop.home / "runs" / replayed["id"]
    assert f"--config-dir {laptop.config} --on {HOST}" in replayed["reproduce"]
    assert f"  {ROOT}/{replayed['reproduce']}" in done.stderr
    assert [record["reproduce"] for record in laptop.records()] == [replayed["reproduce"]]
    assert "Traceback" in laptop.run("logs", "--registry=none").stdout
    assert laptop.inspect("report", "--registry=none", code=None)["conclusion"] == "failure"
    assert [test["id"] for test in laptop.inspect("triage", "--registry=none")["new"]] == list(sample.culprits)

    source = laptop.path / ODD
    shutil.copytree(upstream.path, source)
    origin, upstream.path = upstream.path, source
    upstream.git("reset", "--quiet", "--hard", bad)
    upstream.git("checkout", good, "--", "torch")
    results = pair.run("repro", "--src", source, "--json", code=1).json["results"]
    assert sorted(result["verdict"] for result in results) == ["not-reproduced", "reproduced"]  # One fault is in C++.
    upstream.git("checkout", good, "--", "aten")
    assert "need a compile" in pair.run("repro", "--src", source, code=2).stderr
    compiled = pair.run("repro", "--src", source, "--build", "--upstream", origin)
    assert compiled.stdout.count("passes with your edits") == 2
    assert not pair.jobs


def test_the_first_call_installs_in_one_folder_and_the_next_sends_nothing(installed):
    assert f"Putting this version of torchrepro on {HOST}" in installed.first_call.stderr
    assert not list((installed.box.path / "user").iterdir())
    before = sorted(installed.box.home.glob("cache/remote/*/"))
    again = installed.laptop.call(*TORCHREPRO, "runs", "--on", HOST, "--json")
    assert (again.json["runs"], "Putting" in again.stderr) == ([], False)
    assert sorted(installed.box.home.glob("cache/remote/*/")) == before


def test_without_a_variable_the_box_keeps_its_state_where_its_own_torchrepro_would(pair):
    del pair.box.env["TORCHREPRO_HOME"]
    cache = pair.box.path / "user/.cache"
    pair.log_in()
    cache.mkdir()
    (pair.box.home / "cache").rename(cache / "torchrepro")
    said = pair.laptop.call(*TORCHREPRO, "runs", "--on", HOST)
    assert f"{cache.parent}/.local/state/torchrepro/runs" in said.stdout
    made = {path.relative_to(cache.parent).as_posix() for path in cache.parent.glob(".*/*/")}
    assert made == {".cache/torchrepro", ".local/state"}
    assert "Putting" not in said.stderr


def test_paths_filters_and_variables_with_spaces_and_quotes_stay_text(pair, upstream):
    laptop = pair.laptop
    body = f"def test_odd(self): self.assertEqual(os.environ['ODD'], {ODD!r})\ndef test_other(self): self.fail()"
    sha = upstream.commit({"test/test_odd.py": case_file(body)})
    (folder := laptop.path / ODD / "my data").mkdir(parents=True)
    (folder / "a b.txt").write_text("travelled")
    (folder / "link").symlink_to(folder / "a b.txt")
    (laptop.path / ODD / "disabled.json").write_text("{}")
    words = ("--sha", sha, *ON_THE_HOST, "--env", f"ODD={ODD}")
    narrowed = ("-i", "test_odd", "-k", "odd and not (test_other)", "--disabled-tests", f"{ODD}/disabled.json")
    record = pair.run("test", "--category=cpu", "--build", *words, *narrowed, "--json").json
    assert (record["counts"]["passed"], record["counts"]["failed"]) == (1, 0)
    assert f"{laptop.path}/{ODD}/disabled.json" in shlex.split(record["reproduce"])

    typed = b'cat "$ODD/my data/link"; echo; echo "$ODD"; exit 7\n'
    said = pair.run("shell", *words, "--file", f"{ODD}/my data", input=typed, code=7)
    assert f"travelled\n{ODD}\n" in said.stdout
    assert not list(pair.box.path.parent.rglob("made-by-a-shell"))


def test_sessions_of_one_nox_call_share_one_job_and_a_report_follows_on_the_laptop(pair, upstream):
    laptop, sha = pair.laptop, upstream.git("rev-parse", "HEAD")
    options = (*laptop.options, *ON_THE_HOST, "--sha", sha, "--on", HOST, "-i", "test_torch", "--output", "out")
    document = laptop.call(*NOX, "-s", "build", "tests-cpu", "report", "--", *options, "--json").json
    assert [(run["category"], run["conclusion"]) for run in document["runs"]] == [
        ("build", "success"),
        ("cpu", "success"),
    ]
    assert len({record["group"] for record in laptop.records()}) == 1
    assert {path.suffix for path in (laptop.path / "out").iterdir()} >= {".whl", ".html"}
    assert f"Exported {laptop.path}/out/torch-" in str(document["runs"][0]["notes"])
    assert not list(laptop.home.glob("pending/*"))
    listed = laptop.call(*INVOKE, f"--search-root={ROOT}", "runs", "--on", HOST, "--json").json["runs"]
    assert {run["id"] for run in listed} == {run["id"] for run in document["runs"]}

    gone = laptop.call(*TORCHREPRO, "gc", "--on", HOST, "--max-size=1b", "--dry-run", "--json").stdout
    assert document["runs"][0]["id"] in gone


def test_the_jobs_of_a_session_with_a_body_form_one_group_that_waits_for_its_end(pair, upstream):
    laptop = pair.laptop
    (laptop.path / "noxfile.py").write_text(
        "import os, nox\nfrom torchrepro.nox import run\n@nox.session(python=False)\ndef mine(session):\n"
        "    run(session, 'build')\n    run(session, 'test', '--category', 'cpu')\n    os.kill(os.getpid(), 9)\n"
    )
    options = (*laptop.options, *ON_THE_HOST, "--sha", upstream.git("rev-parse", "HEAD"), "--on", HOST)
    laptop.call(*NOX[:-1], "noxfile.py", "-s", "mine", "--", *options, "-i", "test_torch", code=-9)
    build, tests = laptop.records()
    assert (build["group"] == tests["group"], tests["conclusion"]) == (True, "success")
    assert "has not reached the end of mine" in laptop.inspect("report", "--registry=none", code=3)["reason"]


def test_each_command_of_a_call_gets_its_own_result_and_a_lost_one_is_due(machine, monkeypatch):
    jobs = []

    def run_on_host(context, terminal, commands):
        jobs.append([arguments["category"] for _, arguments in commands])
        if jobs[-1] == ["mgpu"]:
            raise InfraError("The connection was lost.")
        return [Result(0, {"of": name}, (write_run(machine.home / "runs", {"a": "passed"}),)) for name in jobs[-1]]

    def command(category):
        return parse_command(["test", "--platform=sample", "--category", category, "--on", HOST], machine.path)

    monkeypatch.setenv("TORCHREPRO_HOME", str(machine.home))
    monkeypatch.setattr("torchrepro.cli.remote.job.run_on_host", run_on_host)
    asked = ["cpu", "inductor", "cpu", "sgpu"]
    with pytest.raises(InfraError), Invocation({}, machine.path) as invocation:
        for foreseen in ("cpu", "sgpu"):
            invocation.expect(*command(foreseen))
        for category in (*asked, "mgpu"):
            invocation.run(*command(category))
    assert [result.document["of"] for result in invocation.results] == asked
    assert jobs == [["cpu", "sgpu"], ["inductor"], ["cpu"], ["mgpu"]]
    assert list(machine.home.glob("pending/*"))


def test_a_run_of_the_laptop_is_repeated_on_the_box(pair, sample):
    words = ("--category=cpu", "--sha", sample.nights[-1], *ON_THE_HOST, "-i", "test_nn", "--build", "--json")
    record = pair.laptop.run("test", *words, code=1).json
    image = pair.run("build", "--sha", sample.nights[-1], *ON_THE_HOST, "--json").json["image"]["ref"]
    document = pair.run("repro", record["id"], "--image", image, "--json", code=1).json
    assert [result["verdict"] for result in document["results"]] == ["reproduced"]
    assert document["runs"][0]["replay_of"] == record["id"]


def test_only_secrets_that_are_named_reach_the_box(pair, upstream):
    laptop = pair.laptop
    laptop.env |= {"QUAY_PASSWORD": "pass-1", "HF_TOKEN": "pass-2", "GITHUB_TOKEN": "pass-3", "BUILD_KEY": "pass-4"}
    laptop.configure(secrets={"tests": ["BUILD_KEY"]})
    sha = upstream.git("rev-parse", "HEAD")
    pair.run("build", "--sha", sha, *ON_THE_HOST)
    typed = b"cat /proc/$PPID/environ /proc/$PPID/cmdline; env; exit 0\n"
    shell = ("shell", "--sha", sha, *ON_THE_HOST)
    assert "pass-" not in pair.run(*shell, input=typed).stdout
    said = pair.run(*shell, "--env", "HF_TOKEN", input=typed).stdout
    assert (said.count("pass-"), "HF_TOKEN=pass-2" in said) == (1, True)
    words = ("test", "--category=cpu", "--sha", sha, *ON_THE_HOST, "-i", "test_torch", "--json")
    assert pair.run(*words).json["host"]["secrets"] == []
    assert pair.run(*words, "--send-secret", "BUILD_KEY").json["host"]["secrets"] == ["BUILD_KEY"]
    stored = (path for name in ("runs", "remote-jobs") for path in (pair.box.home / name).rglob("*") if path.is_file())
    assert not [path for path in stored if b"pass-" in path.read_bytes()]


@pytest.mark.parametrize(
    ("settings", "words", "advice"),
    [
        ({}, ["--upstream", "https://me:pass@127.0.0.1:1/pytorch"], "--send-secret upstream"),
        ({"pip_index": "https://me:pass@127.0.0.1:1/simple"}, [], "--send-secret pip_index"),
        ({"env": {"HF_TOKEN": "pass"}}, [], "--send-secret HF_TOKEN"),
        ({}, ["--send-secret", "NOT_SET"], "no variable that is set"),
        ({}, ["--src", "."], "neither torch/ nor test/"),
        ({}, ["--durations", "absent.json"], "absent.json does not exist"),
        ({}, ["--on=-oProxyCommand=x"], "a name that ssh knows"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_connecting(machine, settings, words, advice):
    machine.env["TORCHREPRO_SSH"] = "touch connected; false"
    machine.configure(**settings)
    said = machine.run("test", "--category=cpu", "--on", HOST, *words, code=2).stderr
    assert advice in said
    assert ":pass" not in said
    assert not (machine.path / "connected").exists()


def files_sent(machine, *words):
    command = parse_command([*map(str, words), "--on", HOST], machine.path)
    members = (tree.members.values() for tree in Order.of(Workspace(machine.path, Progress()), [command]).user_trees)
    return {str(one.relative_to(machine.path)) for own in members for one in own if isinstance(one, Path)}


def test_only_files_that_the_command_reads_are_sent(machine):
    machine.configure(toolchain={"dockerfile": "Dockerfile.mine", "context": ["mine", "../none"]})
    read = {"config/known_failures.yml", "config/suites/a/b.json", "config/docker/mine/a", "docker/Dockerfile.mine"}
    read |= {"docker/rhel/a", "last"}
    for name in (*read, "config/platforms/a.yml~", "docker/.env", "test_nn/a.py", "none"):
        (machine.path / name).parent.mkdir(parents=True, exist_ok=True)
        (machine.path / name).touch()
    words = ("--category=cpu", "--config-dir=config", "--disabled-tests=none", "--wheel=last", "-i", "test_nn")
    assert files_sent(machine, "test", *words) == {*read, "config/platforms/sample.yml"}


def test_a_login_in_a_comment_is_a_secret_too_and_the_advice_about_secrets_works(machine):
    (machine.config / "platforms/old.yml").write_text("# pip_index: https://me:pass@127.0.0.1:1/simple\n")
    with pytest.raises(UsageError, match=r"--send-secret old\.yml"):
        files_sent(machine, "build", "--config-dir=config")
    assert files_sent(machine, "build", "--config-dir=config", "--send-secret=old.yml")
    assert not files_sent(machine, "runs", "--config-dir=config")
    assert not files_sent(machine, "build", "--upstream=https://127.0.0.1:1/pytorch", "--send-secret=upstream")


def test_a_folder_of_the_laptop_is_never_mistaken_for_the_boxs(pair, upstream):
    if not can_hide_folders():
        pytest.skip("this user cannot make a mount namespace")
    pair.log_in(upstream.path)
    assert "is a folder of your machine" in pair.run("build", "--sha", "HEAD", *ON_THE_HOST, code=2).stderr


def test_a_box_without_python_or_podman_and_one_that_does_not_answer(pair, sample):
    tools = pair.box.path / "tools"
    tools.mkdir()
    for name in ("sh", "git"):
        (tools / name).symlink_to(shutil.which(name))
    pair.log_in(PATH=tools)
    assert "has no Python 3.11 or newer" in pair.run("build", code=3).stderr

    (tools / "python3.11").symlink_to(os.path.realpath(sys.executable))
    (tools / "python3").symlink_to("/nowhere")
    said = pair.run("build", "--sha", sample.nights[-1], "--json", code=3)
    assert said.json["reason"].startswith(f"On {HOST}: podman is not installed.\nInstall podman")
    checks = pair.laptop.call(*TORCHREPRO, "doctor", "--platform=sample", "--on", HOST, "--json", code=None)
    assert checks.code and "podman is not installed" in checks.stdout

    (pair.server.folder / "known_hosts").write_text("")
    said = pair.run("build", code=3).stderr
    assert "Host key verification failed" in said
    pair.server.process.terminate()
    pair.server.process.wait()
    said = pair.run("nightly", code=3).stderr
    assert "Connection refused" in said
    assert f"Make `ssh {HOST} true` work" in said
    assert pair.laptop.inspect("report", code=None)["conclusion"] == "error"


def test_a_remote_podman_points_to_on(machine):
    machine.env["CONTAINER_HOST"] = "ssh://me@127.0.0.1:1/run/podman/podman.sock"
    assert "--on 127.0.0.1" in machine.run("build", code=2).stderr
    said = machine.call(*TORCHREPRO, "doctor", "--platform=sample", "--json", code=None)
    assert "--on 127.0.0.1" in json.dumps(said.json)


def test_a_terminal_gets_colours_and_the_shell_a_terminal(pair, upstream):
    def on_a_terminal(*words, typed=b""):
        pid, screen = pty.fork()
        if not pid:
            os.execve(sys.executable, [*TORCHREPRO, *map(str, pair.words(*words))], pair.laptop.env | {"TERM": "xterm"})
        seen = b""
        with os.fdopen(screen, "r+b", buffering=0) as file:
            try:
                while chunk := file.read(4096):
                    seen += chunk
                    if typed and b"(torchrepro) " in seen:
                        typed, _ = b"", file.write(typed)
            except OSError:  # Linux's way to say that the terminal has closed.
                pass
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), seen.decode()

    words = ("--sha", upstream.git("rev-parse", "HEAD"), *ON_THE_HOST)
    code, seen = on_a_terminal("build", *words, "-q")
    assert (code, "\x1b[1;32mSUCCESS" in seen) == (0, True)
    code, seen = on_a_terminal("shell", *words, typed=b"test -t 0 && exit $((40 + 2))\n")
    assert code == 42, seen


def test_a_script_and_a_wheel_of_the_laptop_run_on_the_box(new_pair, new_user):
    pair = new_pair()
    user = new_user(pair.laptop)
    pair.log_in(pair.laptop.path, PIP_INDEX_URL=user.machine.env["PIP_INDEX_URL"])
    wheel = Path(shutil.copy(user.index.release("2.3.0"), pair.laptop.path)).name
    for torch in ("2.4.0", wheel):
        record = user.run(asserts("old"), "--torch", torch, "--pip=vision", "--on", HOST, code=1).json
        assert failed_ids(record) == ["repro.py"]
    assert (pair.box.home / "cache/packages" / record["image"]["id"]).is_dir()
    assert user.call("repro", "--on", HOST, "--json", code=1).json["results"][0]["verdict"] == "reproduced"
    found = user.bisect(asserts("old"), "--good=2.1.0", "--bad", wheel, "--on", HOST).found
    assert (found["good_release"], found["bad_release"]) == ("2.2.0", "2.3.0")
