"""`shell --sha`, which needs no run."""


def test_a_shell_in_a_commits_image_has_the_edits_files_and_variables(podman, machine, sample):
    (machine.path / "source/torch").mkdir(parents=True)
    (machine.path / "source/torch/mine.py").write_text("WORD = 'edited'\n")
    (machine.path / "try.py").write_text("import os, torch.mine\nprint(torch.mine.WORD, os.environ['A'])\n")
    words = ("--sha", sample.nights[-1][:8], "--src=source", "--file=try.py", "--env=A=b c")
    done = machine.run("shell", *words, input=b"python try.py; type repro; exit 7\n", code=7)
    assert "edited b c\n" in done.stdout
    assert "repro: not found" in done.stderr
    assert machine.records() == []


def test_what_such_a_shell_cannot_do_is_refused(podman, machine, sample):
    sha = ("--sha", sample.nights[-1])
    assert "needs no run" in machine.run("shell", "last", *sha, code=2).stderr
    assert "need 1 GPU" in machine.run("shell", *sha, "--category=sgpu", code=2).stderr
    assert "need 1 GPU" in machine.run("shell", *sha, "--gpus=0", code=2).stderr
    said = machine.run("shell", "--sha", sample.nights[0], "--engine=host", code=2).stderr
    assert " build " in said
