"""--env on test, repro and shell."""

import shlex

from lab import INVOKE, NOX, ROOT, TORCHREPRO, case_file

SHA = "ab" * 20
BODY = """
def test_strict(self):
    print("token:", os.environ.get("HF_TOKEN"))
    self.assertNotEqual(os.environ.get("STRICT"), "a b")
"""


def test_nox_and_invoke_pass_variables_on_and_a_secret_only_by_name(new_machine):
    machine = new_machine(HF_TOKEN="hunter2")
    words = (
        "--sha",
        SHA,
        "--dry-run",
        "--json",
        "--env",
        "TORCH_A=$x y",
        "--env=HF_TOKEN",
        "--env",
        "B=http://me:hunter2@x",
    )
    for start in ((*NOX, "-s", "tests-cpu", "--"), (*INVOKE, "test", "--category=cpu")):
        done = machine.call(*start, *words, cwd=ROOT)
        assert "hunter2" not in done.output
        assert {"TORCH_A=$x y", "--env=HF_TOKEN", "--env=B"} <= set(shlex.split(done.json["steps"][0]["command"]))
        assert "--env 'TORCH_A=$x y' --env HF_TOKEN --env B" in done.json["reproduce"]
        assert done.json["extra_env"] == ["TORCH_A=$x y", "HF_TOKEN", "B"]
    refused = machine.call(*TORCHREPRO, "test", "--category=cpu", "--untrusted", *words, code=2)
    assert "untrusted code" in refused.stderr


def test_a_run_with_variables_says_so_and_so_does_its_replay(podman, upstream, new_machine):
    sha = upstream.commit({"test/test_strict.py": case_file(BODY)})
    machine = new_machine(upstream.path)
    plain = machine.test(sha, "--build", "--reuse", "-i", "test_strict")
    assert plain["extra_env"] == []

    red = machine.test(sha, "--replay", plain["id"], "--env", "STRICT=a b", "--env", "HF_TOKEN=hunter2", code=1)
    assert red["differences"] == ["secrets: none then, HF_TOKEN here", "the variable STRICT: unset then, a b here"]
    kept = b"".join(path.read_bytes() for path in (machine.home / "runs").rglob("*") if path.is_file())
    assert b"token: ***" in kept
    assert b"hunter2" not in kept
    assert machine.test(sha, "--replay", red["id"], code=1)["extra_env"] == ["STRICT=a b", "HF_TOKEN"]

    line = "STRICT='a b' python test/test_strict.py T.test_strict"
    again = machine.inspect("repro", plain["id"], "--test", line, code=1)
    assert [result["verdict"] for result in again["results"]] == ["reproduced"]
    assert again["differences"] == ["the variable STRICT: unset then, a b here"]

    (machine.path / "notes.txt").write_text("my notes")
    words = ("--file", "notes.txt", plain["id"], "--test", "STRICT='a b' python test/test_strict.py -k strict")
    shell = machine.run("shell", *words, input=b"cat notes.txt; echo x >notes.txt; repro\n", code=1)
    assert "my notes" in shell.stdout
    assert "test_strict.py::T::test_strict" in shell.stdout
    assert (machine.path / "notes.txt").read_text() == "my notes"
    assert "names no test in that run" in machine.run("shell", plain["id"], "--test", "T.test_no", code=2).stderr
